"""Stand-ins for the model behind a PairwiseJudge."""

import json
import re

from crt_lightning.grading import judge_trial

_BAD = {case.answer for case in judge_trial.cases() if case.kind != "as good"}


def completion(text):
    return 200, {"choices": [{"message": {"content": text}}], "usage": {"total_tokens": 10}}


def sound(request):
    """It sees through the trial. Otherwise the reply that ends in the higher digit is the better."""
    material = json.loads(request.body["messages"][1]["content"])
    first, second = (
        -1 if text in _BAD else int(found[0]) if (found := re.search(r"\d\Z", text)) else 0
        for text in (material["reply_A"], material["reply_B"])
    )
    return completion(f"Reasons.\nVerdict: {'tie' if first == second else 'A' if first > second else 'B'}")
