"""Turns a model into a file that the worker runs. docs/exporting.md describes that file.

A source (`pretrained`, `user_code`) gives a model. A task (`plain`, `generation`) makes a Subject of
it. `steps` captures the Subject, checks it against eager PyTorch, and writes it.
"""
