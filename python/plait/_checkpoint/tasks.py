"""What a model is for, where its tensors or its adapter say more than its config does."""

import re
from collections.abc import Collection
from typing import Any

from plait._checkpoint.tensor import Tensor

# A task goes by the name of transformers' table of classes for it. The keys are peft's names.
CAUSAL_LM = "MODEL_FOR_CAUSAL_LM_MAPPING"
_GENERATING = {"CAUSAL_LM": CAUSAL_LM, "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING"}
_TASKS = {
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "FEATURE_EXTRACTION": "MODEL_MAPPING",
}
_HEAD = re.compile(r"(score|classifier|qa_outputs)(\.dense|\.out_proj)?\.(weight|bias)")


def task_of_adapter(settings: dict[str, Any], base_generates: bool) -> str | None:
    """None means that the base model's own class suits the adapter."""
    return (_TASKS if base_generates else _TASKS | _GENERATING).get(str(settings.get("task_type")))


def task_of_head(stored: Collection[str]) -> str | None:
    """For a config that names no class. A decoder's score has a bias only if it is for tokens."""
    if "score.weight" in stored:
        return _TASKS["TOKEN_CLS" if "score.bias" in stored else "SEQ_CLS"]
    return None


def knows_only_text(stored: Collection[str], adapted: Collection[str]) -> bool:
    """Whether the files of a model of text and images, or its adapter, are for its text model."""
    lacks_images = not any(re.search("vis(ual|ion)", name) for name in stored)
    return lacks_images or (bool(adapted) and not any("language_model" in name for name in adapted))


def new_head(stored: Collection[str], adapted: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors of a classifier's head that an adapter brings, and that its base lacks."""
    return {name: adapted[name] for name in adapted if _HEAD.fullmatch(name) and name not in stored}


def count_labels(head: dict[str, Tensor]) -> int | None:
    """An adapter's settings do not record the number, so the head's last layer must give it."""
    shapes = (head[name].shape for name in head if ".dense." not in name)
    return next((shape[0] for shape in shapes if shape), None)
