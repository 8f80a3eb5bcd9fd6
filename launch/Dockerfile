# For `bertjax launch gke`. From the repository's root: docker build -f launch/Dockerfile -t IMAGE .
FROM python:3.14
COPY LICENSE README.md pyproject.toml setup.cfg /src/
COPY bertjax /src/bertjax
RUN pip install --no-cache-dir '/src[tpu,gcs,sentencepiece]'
