"""The folders of Transformers, sentence-transformers and PEFT, read and written without those libraries."""
