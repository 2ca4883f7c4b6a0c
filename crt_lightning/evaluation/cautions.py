"""What could make a verdict untrue of the model in production."""

from collections.abc import Iterator
from statistics import fmean

from crt_lightning.evaluation.measures import MOST_CUT_OFF, decoding_in_words
from crt_lightning.evaluation.results import Evaluated, Results


def cautions(results: Results, model: Evaluated) -> Iterator[str]:
    """Sentences about the base and this model."""
    for each, name in ((results.base, "the base's"), (model, "its")):
        cut_off = {benchmark: outcomes.truncated.mean() for benchmark, outcomes in each.outcomes.items()}
        if cut_off[worst := max(cut_off, key=lambda benchmark: cut_off[benchmark])] > MOST_CUT_OFF:
            yield (
                f"The cap cut off {cut_off[worst]:.0%} of {name} responses on {worst}, which understates their length "
                "and accuracy. Unless production has that cap, raise --max_tokens."
            )
        if refused := fmean(outcomes.refused.mean() for outcomes in each.outcomes.values()):
            yield f"The server refused {refused:.1%} of {name} requests, which count as wrong and as 0 tokens."
    if model.decoding != results.base.decoding:
        yield f"It was sampled at {model.decoding}, and the base at {results.base.decoding}."
    if model.run and (trained := decoding_in_words(**model.run["decoding"])) != model.decoding:
        yield f"This is at {model.decoding}, whereas the run judged its promise at {trained}."
