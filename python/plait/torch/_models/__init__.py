"""Whole models: mHC for any model, and patching and loading those of transformers."""
