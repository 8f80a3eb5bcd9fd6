import string

import pytest
from tiny_model import SPECIALS

WORDS = [
    "the",
    "bank",
    "river",
    "of",
    "paris",
    "book",
    "who",
    "play",
    "##ing",
    "##s",
    *string.ascii_lowercase,
    *".,?=@",
]


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """A factory that saves a small transformers model, and returns its directory, the model and its tokenizer."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

    def make_model(architecture, **overrides):
        directory, vocabulary = tmp_path_factory.mktemp(architecture), [*SPECIALS, *WORDS]
        dimensions = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32, "num_hidden_layers": 1}
        config = transformers.BertConfig(
            vocab_size=len(vocabulary),
            max_position_embeddings=80,
            attn_implementation="eager",
            **dimensions | overrides,
        )
        torch.manual_seed(0)
        model = getattr(transformers, architecture)(config).eval().requires_grad_(False)
        for name, weight in model.named_parameters():
            weight.normal_(name.endswith("LayerNorm.weight"), 0.3)
        tokenizer = transformers.BertTokenizer({token: index for index, token in enumerate(vocabulary)})
        model.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        return directory, model, tokenizer

    return make_model
