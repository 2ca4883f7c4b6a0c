"""A small task and a tiny model on which whole runs take minutes."""

from crt_lightning.testbed._model import MODEL_NAME, model_folder, teach_once

__all__ = ["MODEL_NAME", "model_folder", "teach_once"]
