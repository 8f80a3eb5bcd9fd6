"""Reads documents from files in any supported format. Invalid records are reported by file and line."""

from bertjax.data.readers.options import Document, ReadOptions
from bertjax.data.readers.reader import DocumentReader, read_documents
from bertjax.data.readers.sources import SourceFile, describe_source_paths, find_sources

__all__ = [
    "Document",
    "DocumentReader",
    "ReadOptions",
    "SourceFile",
    "describe_source_paths",
    "find_sources",
    "read_documents",
]
