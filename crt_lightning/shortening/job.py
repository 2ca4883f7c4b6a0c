"""`shorten`: from a model and a file to a verdict, and to a shorter model if the verdict is to ship it."""

import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from crt_lightning.base.console import quieten_libraries, say, warn
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import locked_folder
from crt_lightning.compare.gate import CANNOT_TELL_YET, DO_NOT_SHIP, SHIP, Rule, margin_for
from crt_lightning.compare.selection import select
from crt_lightning.core.measure import Measure
from crt_lightning.evaluation.benchmarks import limited
from crt_lightning.evaluation.evaluate import evaluate
from crt_lightning.evaluation.free_baselines import free_baseline
from crt_lightning.evaluation.tasks import HELD_OUT
from crt_lightning.exporting.export import export
from crt_lightning.grading.by_source import measure_of
from crt_lightning.reporting.build import Report, report
from crt_lightning.settings.comparing import SelectSettings
from crt_lightning.settings.fields import as_list, taking, updated
from crt_lightning.settings.run import RunSettings
from crt_lightning.settings.shortening import ShortenArguments, ShortenSettings
from crt_lightning.shortening import budget
from crt_lightning.shortening.asking import asking, how_to_sample
from crt_lightning.shortening.budget import VerdictSize
from crt_lightning.shortening.findings import (
    Declined,
    FreeSetting,
    Survey,
    good_free_setting,
    require_some_mistakes,
    require_something_to_learn,
    survey_in_words,
)
from crt_lightning.shortening.folder import JobFolder, Record
from crt_lightning.shortening.graders import GRADERS, suited_to
from crt_lightning.shortening.plan import Plan, plan_for, plan_in_words
from crt_lightning.shortening.request import Request
from crt_lightning.shortening.rows import read
from crt_lightning.shortening.survey import Surveyor, highest_cap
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
    folder = JobFolder(Path(options.out).expanduser().absolute())
    with locked_folder(folder.path, "--out"):
        try:
            return _Job(request, folder, began).finish()
        except Declined as reason:
            return Shortened(DECLINED, f"Nothing was trained: {reason}")


class _Job:
    def __init__(self, request: Request, folder: JobFolder, began: float) -> None:
        self._request, self._options, self._folder = request, request.options, folder
        earlier = folder.read()
        self._settings, self._rows, self._kind = read(request, earlier.date if earlier else None)
        self._record = folder.begin(Record.new(self._settings, self._rows, request.options.seconds), earlier)
        self._began = began - self._record.seconds_spent

    def finish(self) -> Shortened:
        survey, is_new = self._surveyed(), not self._folder.has_trained
        if is_new and (outcome := self._without_training(survey)):
            return outcome
        plan = self._planned(survey)
        settings = plan.applied_to(self._settings)
        say(plan_in_words(plan, settings, self._rows, survey, self._rule, self._measure))
        if is_new:
            self._record = self._folder.write_plan(self._record, settings)
        if self._options.dry_run:
            words = f"The plan is in {self._folder.plan}. The same command without --dry_run follows it."
            return Shortened(PLANNED, words, plan=self._folder.plan)
        if not self._folder.run.summary.exists():
            self._train(settings)
        return self._judged(settings, plan.verdict)

    def _surveyed(self) -> Survey:
        """It also settles the grader and the cap."""
        if survey := self._record.survey:
            self._use_grader(self._record.grader)
        else:
            survey = self._new_survey()
        cap = self._request.settings.model.sampling.max_tokens or survey.usual_cap
        self._settings = updated(self._settings, {"model": {"sampling": {"max_tokens": cap}}})
        say(survey_in_words(survey, self._measure, str(self._settings.model.served_decoding)))
        return survey

    def _new_survey(self) -> Survey:
        def note(name: str, seconds: float) -> None:
            self._note(timed=self._record.timed | {name: seconds})

        if not self._record.timed:
            self._folder.discard(self._folder.survey)
        surveyor = Surveyor(self._request, self._rows, self._folder.survey, self._spent, self._record.timed, note)
        try:
            probed = surveyor.probe(self._settings)
            self._use_grader(grader := self._kind and suited_to(self._kind, probed.finished))
            survey = surveyor.survey(self._settings, probed)
            require_something_to_learn(survey, self._measure)
        except (Declined, CRTError):  # nothing is kept, since the remedy may be an edit of the verifier or of the model
            self._note(timed={})
            raise
        self._note(grader=grader, survey=survey, timed={})
        return survey

    def _use_grader(self, name: str | None) -> None:
        if name:
            self._settings.model.grader.close()
            self._settings = updated(self._settings, {"model": {"grader": GRADERS[name].build()}})
            say(f"Grader: {GRADERS[name].reason}")

    def _without_training(self, survey: Survey) -> Shortened | None:
        if self._options.train_anyway:
            return None
        if free := good_free_setting(survey, self._rule.margin):
            say(f"One setting looks as good as training could be, and is tested first: {free.condition.name}")
            if self._options.dry_run:
                return None
            if outcome := self._tested(free, survey):
                return outcome
        try:
            require_some_mistakes(survey, self._measure)
        except Declined:
            self._note(survey=None)
            raise
        return None

    def _tested(self, free: FreeSetting, survey: Survey) -> Shortened | None:
        """None if it fails on the verdict's rows. Where those cannot tell, they could not tell of a trained model."""
        size, out = self._verdict_size(survey), self._folder.free_results
        rows, columns = {HELD_OUT: limited(self._rows.verdict, size.questions)}, self._options.by or None
        with asking(self._request, self._settings, rows, out, size.samples, size.cap, columns=columns) as session:
            session.scores()
            session.scores_of([free_baseline(session.base, free.condition, out)])
        of_select = {each.name for each in fields(SelectSettings)}
        choice = select(out, **{name: value for name, value in self._for_report.items() if name in of_select})
        (tested,) = choice.candidates
        if choice.decision == DO_NOT_SHIP or tested.accuracy_change < -choice.margin:
            say(f"It did not hold: {100 * tested.accuracy_change:+z.1f} points, {tested.status}.")
            self._note(plan=None)  # that of a dry run had the time which this test has taken
            return None
        written = report(out, self._folder.report, **self._for_report)
        say("Nothing was trained. To train all the same, give --train_anyway.")
        return self._outcome(written, setting=tested.setting if choice.chosen else None)

    def _planned(self, survey: Survey) -> Plan:
        if not (plan := self._record.plan):
            seconds = self._request.seconds
            budget.require_time(seconds, self._spent(), survey.seconds_a_response, survey.seconds_a_batch)
            verdict = self._verdict_size(survey)
            left = budget.time_for_training(seconds, self._spent(), verdict)
            self._note(plan=(plan := plan_for(self._request, self._settings, self._rows, survey, verdict, left)))
        return plan

    def _train(self, settings: RunSettings) -> None:
        run = self._folder.run
        resumes = self._folder.has_trained or run.ended_before_saving
        self._record = self._folder.write_plan(self._record, settings)
        if self._request.ranks > 1:  # Lightning starts further ranks by running the command again
            flags = [f"--config={self._folder.plan}", f"--trainer.default_root_dir={run.path}"]
            _fit_apart([*flags, *["--ckpt_path=last"] * resumes])
            return
        trainer, model, data = Parts.of(updated(settings, {"trainer": {"default_root_dir": run.path}}))
        with closing(model):
            trainer.fit(model, data, ckpt_path="last" if resumes else None)

    def _judged(self, settings: RunSettings, size: VerdictSize) -> Shortened:
        folder, how = self._folder, how_to_sample(self._request, settings)
        say(f"\nJudging on {size.questions:,} questions that had no part in training")
        how |= {"limit": size.questions, "samples": size.samples, "max_tokens": size.cap}
        how |= {"train_files": settings.data.train_files, "val_files": settings.data.val_files}
        evaluate(folder.run.path, folder.results, columns=self._options.by or None, **how)
        written = report(folder.results, folder.report, **self._for_report)
        if written.decision == CANNOT_TELL_YET:
            run = shlex.quote(str(folder.run.path))
            say(f"To judge it on further questions:\n  crt-lightning evaluate {run} --benchmarks FILE --out FOLDER")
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

    def _verdict_size(self, survey: Survey) -> VerdictSize:
        """A response of the base's that is cut off counts as right, so the cap is generous."""
        served = self._settings.model.served_decoding
        cap = min(max(2 * served.max_tokens, survey.cap), highest_cap(self._request, self._settings, self._rows))
        return budget.verdict_size(survey, len(self._rows.verdict), self._request.seconds, cap, not served.temperature)

    def _note(self, **changes: Any) -> None:
        self._record = self._folder.write(replace(self._record, seconds_spent=self._spent(), **changes))

    def _spent(self) -> float:
        return time.monotonic() - self._began

    @property
    def _measure(self) -> Measure:
        return measure_of(self._settings.model.grader)

    @property
    def _rule(self) -> Rule:
        """If a free setting was tested first, or will be, the two tests share the chance of a wrong pass."""
        margin, survey = self._options.margin or margin_for(self._request.max_loss), self._record.survey
        will_be = survey and good_free_setting(survey, margin) and not self._options.train_anyway
        return Rule(margin, 1 - Rule().error_rate / (2 if will_be or self._folder.free_results.exists() else 1))

    @property
    def _for_report(self) -> dict[str, Any]:
        """The verdict is at the prices that training had."""
        prices = {
            name: value for name, value in vars(self._settings.model.episodes).items() if name.startswith("price")
        }
        return (
            self._options.for_report | {"confidence": self._rule.confidence} | (prices if prices["price_out"] else {})
        )


def _fit_apart(flags: list[str]) -> None:
    """A signal to this process is passed on, so that the run saves. Ctrl-C reaches both by itself."""
    with subprocess.Popen([sys.executable, "-m", "crt_lightning", "fit", *flags]) as process:
        passed_on = (signal.SIGTERM, signal.SIGUSR1)
        earlier = {each: signal.signal(each, lambda number, _: process.send_signal(number)) for each in passed_on}
        try:
            status = process.wait()
        finally:
            for each, handler in earlier.items():
                signal.signal(each, handler)
    if status > 128:
        raise SystemExit(status)
    require(not status, f"training ended with status {status}. The same command goes on from its last checkpoint")
