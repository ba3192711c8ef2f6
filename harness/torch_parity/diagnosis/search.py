"""Looks for the simplest known faults that reproduce the user's output, within a bounded amount of work."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from ..formats.precision import FORMATS
from ..models.model import Case
from ..numerics import steps
from ..progress import track
from ..verdict.expectation import Expectation
from .causes import causes_of
from .causes.entry import Cause, Fit, Variant, norm_names, sublayers
from .causes.masks import BLIND_ROW_HABITS
from .causes.rounding import PRECISION
from .fit import fit_variant
from .probe import Fault, Probe, Trial

# The work allowed, in the nanoseconds of `Case.work`: all that a small case can use, and enough runs for a large one.
QUICK_WORK, MOST_WORK, WANTED_RUNS = 1.2e9, 15e9, 400
CLOSER = 0.6  # an explanation must bring the error down to this share
# Distances are in units of noise, in which a right explanation leaves less than 1.
NO_EFFECT = 0.05  # a change below this does nothing in the case
BEST_DISTANCE = 0.3  # coming nearer than correct code usually does is luck, and earns nothing more
EQUALLY_NEAR = 1.2  # two distances within this factor differ only by noise
NEAR_MISS = 1.5  # a match that leaves more may only be near the real fault
FAR = (
    4  # times: a trial this much further than the best is no rival, and an effect this much larger no part of the error
)
# How unlikely a match by chance must be, as a natural logarithm, for one fault and for two.
SURPRISE = {1: 1.0, 2: 12.0}
MOST_VERIFIED = 8  # of the nearest trials; each takes noisy runs of its own
VERIFYING_RUNS = 4  # about what those cost
FAULTS_PER_LAYER = 8  # the best aligned ones are tried in each layer alone
LOCAL_SHARE = 0.7  # of the work, after which the rest is kept for pairs
REPLAYED = 1 / 3  # one narrow step must bring the error down to this share: it replays the very same roundings
PAIRS_BEFORE_FITS = 3  # the nearest faults are paired with every other before any is paired with a fitted number
FEWEST_MODULE_RUNS = 50  # enough to find a wrong activation or eps in one layer of a large model
# A fault in one of n equal places lines up with the same fault in all of them by about 1 / sqrt(n).
PROMISING = 0.15
ALIGNED = 0.7  # a fault in the right place, but with the wrong number, lines up with the error at least this well
RANKED_RUNS, RANKED_SHARE = 24, 0.5  # with a sketch; that share of them goes to single faults
WHOLE_RUNS = 12  # about what the faults that mix queries take


def faults_of(case: Case, causes: Iterable[Cause]) -> list[Fault]:
    return [(cause, variant) for cause in causes if cause.applies(case) for variant in cause.variants(case)]


class Search:
    """Trials run on `probe.case`, which may be a short prefix; what is claimed has been verified on `whole` too."""

    def __init__(self, probe: Probe, whole: Case, settings_only: bool, sketch: Probe | None = None) -> None:
        """A `sketch` ranks the faults cheaply, so that few need a run of their own."""
        self.sketch = sketch
        self._settings_only = settings_only
        self.probe, self.whole, self.case = probe, whole, probe.case
        work = self.case.work
        self._allowed = max(QUICK_WORK / work, min(WANTED_RUNS, MOST_WORK / work))
        if self.case.model.survey:  # it cannot be shortened
            self._allowed = max(self._allowed, FEWEST_MODULE_RUNS)
        if sketch:
            self._allowed = min(self._allowed, max(RANKED_RUNS, QUICK_WORK / work))
        self._narrowed: set[Variant] = set()
        self._causes = [cause for cause in causes_of(self.case) if cause is not PRECISION]
        self.singles: list[Trial] = []
        self.tried: list[Trial] = []  # every trial that was near enough to be considered
        self.not_tried: list[str] = []

    def run(self) -> list[Trial]:
        """Explanations of the first stage that has any, closest first."""
        stages: list[Callable[[], list[Trial]]] = [self._single, self._narrow, self._fitted, self._local]
        stages += [self._on_the_whole, self._pairs]
        if self.case.model.survey:
            stages = [self._in_modules, self._narrow, self._fitted, self._in_any_module, self._pairs]
        elif self._settings_only:
            stages.remove(self._local)
        for stage in stages:
            if found := stage():
                return found
        return []

    def _within_budget(self, what: str, share: float = 1) -> bool:
        if self.probe.runs >= self._allowed * share and what not in self.not_tried:
            self.not_tried.append(what)
        return self.probe.runs < self._allowed * share

    def _trials(self, candidates: list[tuple[Fault, ...]], what: str, share: float = 1) -> list[Trial]:
        trials = []
        for faults in track(candidates, f"trying {what or 'known causes'}"):
            if not self._within_budget(what or faults[0][0].id, share):
                continue
            trials.append(trial := self.probe.trial(*faults))
            if len(faults) == 1 and trial.blind_rows and faults[0][0].empties_rows:
                cause, variant = faults[0]
                habits = [replace(variant, patches=variant.patches + habit.patches) for habit in BLIND_ROW_HABITS]
                trials[-1] = min([trial, *(self.probe.trial((cause, habit)) for habit in habits)], key=_distance)
        return trials

    def _verified(self, trials: list[Trial]) -> list[Trial]:
        probe = self.probe
        found: list[Trial] = []
        self.tried += filter(self._convincing, trials)
        for trial in sorted(filter(self._convincing, trials), key=_distance)[:MOST_VERIFIED]:
            if found and trial.distance > FAR * max(found[0].distance, 1):
                break
            probe.runs += VERIFYING_RUNS
            if probe.reproduces(trial, self.case) and (self.whole is self.case or probe.reproduces(trial, self.whole)):
                found.append(trial)
        return found

    def _convincing(self, trial: Trial) -> bool:
        gain = self.probe.distance / max(trial.distance, BEST_DISTANCE)
        return gain * CLOSER >= 1 and self.probe.spread * math.log(gain) >= SURPRISE[len(trial.faults)]

    def _single(self) -> list[Trial]:
        faults = [fault for fault in faults_of(self.case, self._causes) if fault[1].settings or not self._settings_only]
        share = 1.0
        if sketch := self.sketch:
            faults.sort(key=lambda fault: -sketch.trial(fault).alignment)
            share = RANKED_SHARE
        self.singles = self._trials([(fault,) for fault in faults], "less likely causes" if sketch else "", share)
        found = self._verified(self.singles)
        if found and found[0].distance > NEAR_MISS:  # the real fault may be a fitted number
            fitted = [trial for trial in self._fitted() if trial.distance < CLOSER * found[0].distance]
            return fitted + found
        return found

    def _fits(self, beside: tuple[Fault, ...], what: str) -> Iterator[Trial]:
        for cause in self._causes:
            for fit in cause.fits(self.case) if all(cause is not other for other, _ in beside) else ():
                if self._within_budget(what) and (variant := fit_variant(self.probe, fit, beside)):
                    trial = self.probe.trial(*beside, (cause, variant))
                    if not self._convincing(trial) or self.probe.holds_elsewhere(trial):
                        yield trial

    def _fitted(self) -> list[Trial]:
        trials = list(self._fits((), "fitted numbers"))
        self.singles += trials
        return self._verified(trials)

    def _local(self) -> list[Trial]:
        """A fault in only one attention, norm or layer. Its effect everywhere then points the way of the error."""
        ranked = sorted(self._effective(), key=lambda trial: -trial.alignment)
        faults = [trial.faults[0] for trial in ranked]
        # A change that breaks the shapes of one attention may still fit the other.
        faults += [trial.faults[0] for trial in self.singles if trial.distance == math.inf]
        in_parts = [(cause, local) for cause, variant in faults for local in self._in_parts(cause, variant)]
        layers = [*self.case.encoder.layers, *self.case.stack.layers]
        in_layers = [
            (
                cause,
                variant.only_in(
                    layer.prefix, f"{layer.prefix.partition('layers')[0]}layer {layer.number}".replace(".", " ")
                ),
            )
            for cause, variant in (faults[:FAULTS_PER_LAYER] if len(layers) > 1 else ())
            for layer in layers
        ]
        mixed = [fault for pair in itertools.zip_longest(in_layers, in_parts) for fault in pair if fault]
        # A costly search stops at the first batch with a match; a cheap one looks for its equals too.
        size = 2 * len(layers) if self._allowed <= WANTED_RUNS and len(layers) > 1 else len(mixed) + 1
        for chunk in itertools.batched(mixed, size, strict=False):
            batch: list[tuple[Fault, ...]] = [(fault,) for fault in chunk]
            if found := self._verified(self._trials(batch, "faults in one part only", share=LOCAL_SHARE)):
                return found
        return []

    def _in_modules(self) -> list[Trial]:
        """Each cause in turn, and at once in single modules if it points the way of the error."""
        for cause in self._causes:
            trials = self._trials([(fault,) for fault in faults_of(self.case, [cause])], "")
            self.singles += trials
            found = self._verified(trials)
            if found and found[0].distance > NEAR_MISS:  # the real fault may be a fitted number
                return [trial for trial in self._fitted() if trial.distance < CLOSER * found[0].distance] + found
            best = max(trials, key=lambda trial: trial.alignment, default=None)
            if (
                not found
                and best
                and (cause.often_local or best.alignment > max(PROMISING, 4 / self.probe.spread**0.5))
            ):
                found = self._narrower(best)
            if found:
                return found
        return []

    def _in_any_module(self) -> list[Trial]:
        for trial in sorted(self._effective(), key=lambda trial: -trial.alignment):
            if found := self._narrower(trial):
                return found
        return []

    def _narrower(self, trial: Trial) -> list[Trial]:
        ((cause, variant),) = trial.faults
        if variant.narrower is None or variant in self._narrowed:
            return []
        self._narrowed.add(variant)
        trials = []
        for local in track(variant.narrower(), f"placing {cause.id}"):
            trials += self._trials([((cause, local),)], "faults in one module only")
            if trials and trials[-1].distance <= NEAR_MISS and self.case.work > QUICK_WORK / WANTED_RUNS:
                break
        if found := self._verified(trials):
            # Two forms, such as both GELUs, may each match within the noise.
            rivals = self._forms_at(cause, trials.index(found[0])) if cause.shares_places else []
            nearer = [one for one in rivals if one.distance <= EQUALLY_NEAR * found[0].distance]
            return sorted(found + self._verified(nearer), key=_distance)
        best = max(trials, key=lambda one: one.alignment, default=None)
        return self._at(cause, trials.index(best)) if best and best.alignment > ALIGNED else []

    def _forms_at(self, cause: Cause, place: int) -> list[Trial]:
        forms = [((cause, _narrowed_to(variant, place)),) for variant in cause.variants(self.case)]
        return self._trials(list(forms), "faults in one module only")

    def _at(self, cause: Cause, place: int) -> list[Trial]:
        """The form or the number that comes nearest in all modules need not be that of the faulty one."""
        if not cause.shares_places:
            return []
        if found := self._verified(self._forms_at(cause, place)):
            return found
        fits = [fit._replace(variant=functools.partial(_at_place, fit, place)) for fit in cause.fits(self.case)]
        variants = [fit_variant(self.probe, fit) for fit in fits if self._within_budget("fitted numbers")]
        fitted = [self.probe.trial((cause, one)) for one in variants if one]
        return self._verified([one for one in fitted if self.probe.holds_elsewhere(one)])

    def _in_parts(self, cause: Cause, variant: Variant) -> list[Variant]:
        sites = {}
        if cause.part == "norm":
            sites = {f"{name}.": name for name in norm_names(self.case)}
            if self.case.stack.norm:
                sites |= {"norm.": "the final norm", "layers.": "the layers"}
        elif cause.part == "attention" and "cross_attn" in self.case.masks:
            sites = {site: words for site, words in sublayers(self.case).items() if "attn" in site}
        return [variant.only_in(site, words) for site, words in sites.items()]

    def _narrow(self) -> list[Trial]:
        """One narrow step, replayed rounding for rounding: no other small fault looks like that."""
        if self.probe.distance * FORMATS[self.case.settings.precision].roundoff > FORMATS["bfloat16"].roundoff:
            return []
        trials = self._trials([(fault,) for fault in faults_of(self.case, [PRECISION])], PRECISION.id)
        return self._verified([trial for trial in trials if trial.distance < REPLAYED * self.probe.distance])

    def _on_the_whole(self) -> list[Trial]:
        """Faults that a part of the queries cannot show."""
        if self.whole is self.case:
            return []
        causes = [cause for cause in self._causes if cause.mixes_queries]
        if self.whole.work * WHOLE_RUNS > MOST_WORK:
            self.not_tried += [cause.id for cause in causes]
            return []
        search = Search(Probe(Expectation(self.whole)), self.whole, self._settings_only)
        faults = [fault for fault in faults_of(self.whole, causes) if fault[1].settings or not self._settings_only]
        return search._verified([search.probe.trial(fault) for fault in faults])

    def _effective(self) -> list[Trial]:
        return [trial for trial in self.singles if trial.effect > NO_EFFECT and trial.distance < math.inf]

    def _pairs(self) -> list[Trial]:
        if not any(output.values is not None and np.isfinite(output.values).any() for output in self.case.outputs):
            return []  # too many pairs give nothing but NaN
        # A fault that moves the output much further than the error, or where there is none, cannot be a part of it.
        pool = [trial for trial in self._effective() if trial.effect < FAR * self.probe.distance and not trial.spoils]
        pool.sort(key=_distance)
        faults = [trial.faults[0] for trial in pool]
        nearest = pool[:PAIRS_BEFORE_FITS]
        for rank, first in enumerate(faults):
            pairs: list[tuple[Fault, ...]] = [
                (first, second) for second in faults[rank + 1 :] if _combine(first, second)
            ]
            trials = self._trials(pairs, "some pairs of causes")
            if rank + 1 == min(PAIRS_BEFORE_FITS, len(faults)):
                bases = dict.fromkeys(
                    fault for trial in sorted(nearest, key=_distance)[: PAIRS_BEFORE_FITS + 1] for fault in trial.faults
                )
                trials += [trial for base in bases for trial in self._fits((base,), "some pairs of causes")]
            # Each of the two must be needed.
            if found := self._verified([trial for trial in trials if trial.distance < CLOSER * pool[0].distance]):
                return found
            nearest += sorted(trials, key=_distance)[:1]
        return []


def _narrowed_to(variant: Variant, place: int) -> Variant:
    return variant.narrower()[place] if variant.narrower else variant


def _at_place(fit: Fit, place: int, number: float) -> Variant:
    return _narrowed_to(fit.variant(number), place)


def _distance(trial: Trial) -> float:
    """To two digits, so that of equal faults the one that is listed first wins."""
    return float(f"{trial.distance:.2g}")


def _combine(first: Fault, second: Fault) -> bool:
    """Two faults of one cause go together only if each touches its own parameters."""
    return first[0] is not second[0] or first[1].patches[0].step is steps.parameter
