"""`shorten`: from a model and a file to a verdict, and to a shorter model if the verdict is to ship it."""

import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from crt_lightning.base.console import quieten_libraries, quietly, say, warn
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import locked_folder
from crt_lightning.base.seeds import digest
from crt_lightning.compare.gate import DO_NOT_SHIP, SHIP, Rule, margin_for
from crt_lightning.compare.selection import select
from crt_lightning.core.measure import Measure
from crt_lightning.evaluation.benchmarks import limited
from crt_lightning.evaluation.evaluate import evaluate
from crt_lightning.evaluation.free_baselines import free_baseline
from crt_lightning.exporting.export import export
from crt_lightning.grading.by_source import comparing_graders, measure_of
from crt_lightning.grading.fingerprint import without_folders
from crt_lightning.reporting.build import Report, report
from crt_lightning.run.config import as_config
from crt_lightning.run.job import settle
from crt_lightning.settings.comparing import SelectSettings
from crt_lightning.settings.fields import as_list, taking, updated
from crt_lightning.settings.run import RunSettings
from crt_lightning.settings.shortening import ShortenArguments, ShortenSettings
from crt_lightning.shortening import budget
from crt_lightning.shortening.asking import asking, how_to_sample
from crt_lightning.shortening.budget import Declined, VerdictSize
from crt_lightning.shortening.folder import JobFolder, Record
from crt_lightning.shortening.graders import GRADERS, suited_to
from crt_lightning.shortening.plan import Plan, plan_for, plan_in_words, with_sampler
from crt_lightning.shortening.request import Request
from crt_lightning.shortening.rows import Columns, Rows, kind_of_answers, with_verdict_rows
from crt_lightning.shortening.survey import CAP_GROWTH, FIRST_CAP, PROBED, Probe, Survey, highest_cap, probe, survey
from crt_lightning.training.configured import Parts

PLANNED, DECLINED = "planned", "declined"


@dataclass(frozen=True)
class Shortened:
    """`decision` is "ship this", "do not ship" or "cannot tell yet"; or with no verdict, "declined" or "planned".

    What is to be shipped is either a trained `model`, or a `setting` of the original that needs no training.
    """

    decision: str
    explanation: str
    model: Path | None = None
    setting: str | None = None
    report: Path | None = None
    plan: Path | None = None


@taking(ShortenArguments)
def shorten(arguments: ShortenArguments) -> Shortened:
    """Shorten a model on your data, and say whether to ship it. The same call again goes on where it stopped."""
    flags = [f"--config={os.fspath(config)}" for config in as_list(arguments.config)]
    return shorten_with(arguments, flags, arguments.changes or {})


def shorten_with(options: ShortenSettings, flags: Sequence[str], changes: Mapping[str, Any]) -> Shortened:
    """`flags` are those of `fit`, and `changes` are by a config's keys."""
    quieten_libraries()
    began, request = time.monotonic(), Request.of(options, flags, changes)
    require(
        int(os.environ.get("WORLD_SIZE", 1)) == request.settings.trainer.num_nodes == 1,
        "start shorten as one process on one machine, with --trainer.devices. For more, give its plan.yaml to fit",
    )
    folder = JobFolder(Path(options.out).expanduser().absolute())
    with locked_folder(folder.path, "--out"):
        try:
            return _Job(request, folder, began).finish()
        except Declined as reason:
            return Shortened(DECLINED, f"Nothing was trained: {reason}")


class _Job:
    def __init__(self, request: Request, folder: JobFolder, began: float) -> None:
        self._request, self._options, self._folder = request, request.options, folder
        self._seconds = request.options.seconds or math.inf
        earlier = folder.read()
        if earlier:
            folder.require_unedited_plan(earlier)
        self._read_data(earlier)
        self._asked, seconds = self._hash_of_request(), request.options.seconds
        record = earlier if earlier and (folder.has_trained or earlier.asked == self._asked) else None
        if not folder.has_trained and not (record and record.planned_for == seconds):
            folder.discard(folder.free_results)  # its size came from the time
            record = replace(
                record or Record(self._asked, self._settings.data.date or ""), plan=None, planned_for=seconds
            )
        assert record
        require(
            record.asked == self._asked or not folder.run.summary.exists(),
            f"--out: {folder.path} holds a finished job with another model, other data or other settings",
        )
        if record.planned_for != seconds:
            warn("training has begun, so the plan stays as it was, whatever --time is now")
        self._record, self._began = folder.write(record), began - record.seconds_spent

    def finish(self) -> Shortened:
        found = self._surveyed()
        if not self._folder.has_trained:
            budget.require_something_to_learn(found, self._measure)
            if enough := self._free_setting(found):
                return enough
            budget.require_some_mistakes(found, self._measure)
        plan = self._planned(found)
        settings = plan.applied_to(self._settings)
        say(plan_in_words(plan, settings, self._rows, found, self._rule, self._measure))
        if not self._folder.has_trained:
            self._record = self._folder.write_plan(self._record, settings)
        if self._options.dry_run:
            words = f"The plan is in {self._folder.plan}. The same command without --dry_run follows it."
            return Shortened(PLANNED, words, plan=self._folder.plan)
        self._train(settings)
        return self._judged(settings, plan.verdict)

    def _read_data(self, earlier: Record | None) -> None:
        """Until the base has answered, the grader is the usual one for the data's kind of answers."""
        request, settings = self._request, with_sampler(self._request)
        self._kind: str | None = None
        columns = Columns.of(settings.data)
        date = settings.data.date or (earlier.date if earlier else None)
        settings = replace(settings, data=replace(columns.settings, date=date))
        with quietly():
            if "grader" not in request.named:
                self._kind = kind_of_answers(settings.data) if columns.answer else "none"
                settings = updated(settings, {"model": {"grader": GRADERS[self._kind].build()}})
            settings = with_verdict_rows(settings)
        self._settings, self._cap_given = settle(settings, request.source, None), settings.model.sampling.max_tokens
        self._rows = rows = Rows.of(self._settings, request.source)
        answers = f"Its answers are in the column {columns.answer}"
        if not columns.answer:
            answers = f"None of its columns ({', '.join(columns.found)}) is known to hold answers"
            answers += ". --data.answer_column can name one"
        say(f"Data: {len(rows.verdict):,} questions for the verdict, and {rows.report}\n  {answers}")
        budget.require_rows(rows.independent, rows.for_training + len(rows.verdict))
        require(rows.verdict and rows.for_training >= PROBED, "too few rows are left for the verdict, or for training")

    def _hash_of_request(self) -> str:
        """The rows stand for their files, which may move."""
        config = as_config(updated(self._settings, {"data": {"train_files": None, "val_files": None}}))
        return digest(json.dumps(without_folders(config), sort_keys=True), self._rows.fingerprint)

    def _surveyed(self) -> Survey:
        """It also settles the grader and the cap."""
        if not (found := self._record.survey):
            self._folder.discard(self._folder.survey)
            probed = self._probe()
            grader = self._kind and suited_to(self._kind, probed.finished)
            if self._kind and not grader:
                raise Declined(
                    "the data has no answers, and the model's responses are free text, which a vote cannot compare. "
                    "Add a column of answers, or give --model.grader PairwiseJudge and a judge's --model.grader.url."
                )
            self._use_grader(grader)
            found = self._survey(probed)
            self._note(grader=grader, survey=found)
        else:
            self._use_grader(self._record.grader)
        cap = self._cap_given or found.usual_cap
        self._settings = updated(self._settings, {"model": {"sampling": {"max_tokens": cap}}})
        say(self._survey_in_words(found))
        return found

    def _probe(self) -> Probe:
        """The cap grows until most responses end, for as long as the time could be enough."""
        highest, cap = self._cap_given or self._highest_cap, FIRST_CAP
        require(self._highest_cap > 0, "the longest prompt fills the model's context. Lower --data.max_prompt_tokens")
        while True:
            cap = min(cap, highest, self._highest_cap)
            probed = probe(self._request, self._settings, self._rows, self._folder.survey / f"cap-{cap}", cap)
            budget.require_time(self._seconds, self._spent, self._seconds_a_response(probed), is_surveyed=False)
            if probed.mostly_ends or cap == min(highest, self._highest_cap):
                return probed
            cap *= CAP_GROWTH

    def _survey(self, probed: Probe) -> Survey:
        votes = max((each.panel_size for each in comparing_graders(self._settings.model.grader)), default=0)
        count = budget.questions_to_survey(self._seconds, self._seconds_a_response(probed), probed.has_reasoning, votes)
        cap = min(self._cap_given or 2 * probed.cap, self._highest_cap)
        return survey(self._request, self._settings, self._rows, self._folder.survey / "results", count, cap)

    def _use_grader(self, name: str | None) -> None:
        if name and "grader" not in self._request.named:
            self._settings.model.grader.close()
            self._settings = updated(self._settings, {"model": {"grader": GRADERS[name].build()}})
            say(f"Grader: {GRADERS[name].reason}")

    def _survey_in_words(self, found: Survey) -> str:
        measure, decoding = self._measure, self._settings.model.served_decoding
        lines = [
            f"The original, on {found.questions:,} of the training questions at {decoding}:",
            f"  {'as it is':26}{measure} {found.accuracy:.1%}, {found.length:,.1f} tokens, {found.cut_off:.0%} cut off",
        ]
        for each in found.free:
            length = f"{abs(each.saving):.0%} {'shorter' if each.saving >= 0 else 'longer'}"
            lines.append(f"  {each.condition.name:26}{100 * each.change:+z.1f} points, {length}")
        return "\n".join(lines)

    def _free_setting(self, found: Survey) -> Shortened | None:
        """One that looked as good as training is tested on the verdict's rows, and ends the job unless it falls."""
        if not (free := budget.good_free_setting(found, self._rule.margin)):
            return None
        if self._options.dry_run:
            say(f"The {free.condition.name} looks as good as training. It will be tested first, and may end the job.")
            return None
        say(f"The {free.condition.name} looks as good as training could be. Testing it on the verdict's questions.")
        size, out = self._verdict_size(found), self._folder.free_results
        rows, columns = limited(self._rows.verdict, size.questions), self._options.by or None
        with asking(self._request, self._settings, rows, out, size.samples, size.cap, columns=columns) as session:
            session.scores()
            session.scores_of([free_baseline(session.base, free.condition, out)])
        of_select = {each.name for each in fields(SelectSettings)}
        choice = select(out, **{name: value for name, value in self._for_report.items() if name in of_select})
        (tested,) = choice.candidates
        # Where these rows cannot tell of a setting that looks good, they could not tell of a trained model either.
        if choice.decision == DO_NOT_SHIP or tested.accuracy_change < -choice.margin:
            say(f"It did not hold: {100 * tested.accuracy_change:+z.1f} points, {tested.status}.")
            return None
        written = report(out, self._folder.report, **self._for_report)
        return self._outcome(written, setting=tested.setting if choice.chosen else None)

    def _planned(self, found: Survey) -> Plan:
        if not (plan := self._record.plan):
            budget.require_time(self._seconds, self._spent, found.seconds_a_response, is_surveyed=True)
            verdict = self._verdict_size(found)
            left = budget.time_for_training(self._seconds, self._spent, verdict)
            self._note(plan=(plan := plan_for(self._request, self._settings, self._rows, found, verdict, left)))
        return plan

    def _train(self, settings: RunSettings) -> None:
        """If anything that was asked has changed, `fit` says whether the run can go on with it."""
        run = self._folder.run
        if run.summary.exists():
            return
        resumes = self._folder.has_trained or run.ended_before_saving
        if self._request.ranks == 1:
            trainer, model, data = Parts.of(updated(settings, {"trainer": {"default_root_dir": run.path}}))
            trainer.fit(model, data, ckpt_path="last" if resumes else None)
        else:  # Lightning starts further ranks by running the command again, which must not be this one
            self._record = self._folder.write_plan(self._record, settings)
            flags = [f"--config={self._folder.plan}", f"--trainer.default_root_dir={run.path}"]
            _fit_apart([*flags, *["--ckpt_path=last"] * resumes])
        self._note(asked=self._asked)

    def _judged(self, settings: RunSettings, size: VerdictSize) -> Shortened:
        folder, how = self._folder, how_to_sample(self._request, settings)
        say(f"\nJudging on {size.questions:,} questions that had no part in training")
        how |= {"limit": size.questions, "samples": size.samples, "max_tokens": size.cap}
        how |= {"train_files": settings.data.train_files, "val_files": settings.data.val_files}
        evaluate(folder.run.path, folder.results, columns=self._options.by or None, **how)
        written = report(folder.results, folder.report, **self._for_report)
        if written.decision != SHIP:
            if folder.model.exists():
                warn(f"{folder.model} is from an earlier verdict, which no longer stands")
            return self._outcome(written)
        if not folder.model.exists():
            trust = settings.model.trust_remote_code
            export(folder.run.path, folder.model, folder.report, settings.export.dtype, trust_remote_code=trust)
        return self._outcome(written, model=folder.model)

    def _outcome(self, written: Report, **shipped: Any) -> Shortened:
        assert written.decision and written.verdict
        plan = self._folder.plan if self._folder.plan.exists() else None
        return Shortened(written.decision, written.verdict, report=self._folder.report, plan=plan, **shipped)

    def _verdict_size(self, found: Survey) -> VerdictSize:
        """A response of the base's that is cut off counts as right, so the cap is generous."""
        cap = min(max(2 * self._settings.model.served_decoding.max_tokens, found.cap), self._highest_cap)
        return budget.verdict_size(found, len(self._rows.verdict), self._seconds, cap)

    def _seconds_a_response(self, probed: Probe) -> float:
        return budget.in_full_batches(probed.seconds / PROBED, self._request.device.type)

    def _note(self, **changes: Any) -> None:
        self._record = self._folder.write(replace(self._record, seconds_spent=self._spent, **changes))

    @property
    def _spent(self) -> float:
        return time.monotonic() - self._began

    @property
    def _highest_cap(self) -> int:
        return highest_cap(self._request, self._settings, self._rows)

    @property
    def _measure(self) -> Measure:
        return measure_of(self._settings.model.grader)

    @property
    def _rule(self) -> Rule:
        """If a free setting may be tested first, the two tests share the chance of a wrong pass."""
        margin = margin_for(self._request.max_loss) if self._options.margin is None else self._options.margin
        found = self._record.survey
        is_shared = found and budget.good_free_setting(found, margin)
        return Rule(margin, confidence=1 - Rule().error_rate / (2 if is_shared else 1))

    @property
    def _for_report(self) -> dict[str, Any]:
        return self._options.for_report | {"confidence": self._rule.confidence}


def _fit_apart(flags: list[str]) -> None:
    with subprocess.Popen([sys.executable, "-m", "crt_lightning", "fit", *flags]) as process:
        try:
            status = process.wait()
        finally:
            process.terminate()
    if status:
        raise CRTError(f"training ended with status {status}. The same command goes on from its last checkpoint")
