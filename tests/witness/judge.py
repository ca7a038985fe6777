"""Runs the PTX of scripts' tests in the witness, on sm_90 and sm_80, against NumPy in f64.

    python -m tests.witness.judge [SCRIPT ...] [--only PATTERN] [--sizes M=1,N=2] [--tuned-for M=4096,N=4096]

A script is a path or a bundled name. With none, every bundled script runs.
"""

import argparse
import re
import sys
import time
import warnings
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

import xform
from tests.witness.card import CARDS, IN_ORDER, SHUFFLED, plugged_in
from tests.witness.forms import uncalibrated
from tests.witness.interpreter import Fault, Unsupported
from xform.bundled import folder
from xform.syntax import format_step
from xform.syntax.items import KernelTest
from xform.tools.problem import Problem

BUNDLED = sorted(path.stem for path in folder("scripts").glob("*.xform"))
ROUNDINGS = 4  # the error allowed, in unit roundoffs of the narrowest argument or output
ROUNDED_BY = {"operands=tf32": 2.0**-10, "operands=f8e4m3": 2.0**-4, "operands=f8e5m2": 2.0**-3}


@dataclass(frozen=True)
class Case:
    script: xform.Script
    test: KernelTest
    schedule: str
    target: str

    def __str__(self):
        sizes = ",".join(f"{name}={value}" for name, value in (self.test.types | self.test.sizes).items())
        return f"{self.test.kernel} {self.schedule} {self.target} {sizes}"

    def run(self, trial, tuned_for=None, **options):
        """The worst error as a share of what is allowed, and the PTX forms. Raises the interpreter's faults."""
        problem, name = _problem(self.script, self.test), self.test.kernel
        on_the_real_card = self.script.compile(name, self.schedule, self.target, "numpy")  # `auto` counts its SMs
        steps = on_the_real_card.history(problem.sizes | self.test.types | (tuned_for or {})).plain_steps
        with plugged_in(self.target, trial, **options) as card:
            results = problem.results(self.script.compile(name, steps, self.target, "gpu"))
        # An fp8 argument is exact, and nothing is rounded to its type unless a step says so.
        wide = [x for x in (*problem.arguments.values(), *results.values()) if np.asarray(x).itemsize > 1]
        written = " ".join(map(format_step, steps))
        unit = max([2.0**-20, *map(_unit, wide), *(unit for word, unit in ROUNDED_BY.items() if word in written)])
        errors = (relative_error(got, problem.expected[name]) / max(unit, _unit(got)) for name, got in results.items())
        return max(errors) / ROUNDINGS, card.forms


def _unit(x):
    is_float = isinstance(x, np.ndarray) and x.dtype.kind in "fV"
    return float(ml_dtypes.finfo(x.dtype).eps) / 2 if is_float else 0


def relative_error(got, wanted):
    """The worst, over the element's own size plus a typical one's. A NaN where none belongs gives infinity."""
    got, wanted = got.astype(float), np.asarray(wanted, float)
    typical = np.sqrt(np.mean(finite**2)) if (finite := wanted[np.isfinite(wanted)]).size else 0
    with np.errstate(all="ignore"):
        errors = abs(got - wanted) / (abs(wanted) + typical)
    errors = np.where((got == wanted) | (np.isnan(got) & np.isnan(wanted)), 0, errors)
    return np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(initial=0)


def _problem(script, test):
    """xform draws integers below 8, which would leave most pages, positions and labels unread."""
    problem = Problem(script.kernel(test.kernel), test, script.path.parent)
    known, rng = problem.sizes, np.random.default_rng(0)
    limits = {"Table": known.get("Pages"), "Label": known.get("V"), "Ids": known.get("V")}
    limits["Length"] = "Pages" in known and 16 * known.get("T", 0) + 1
    for name, array in problem.arguments.items():
        if limits.get(name) and not test.inputs:
            array[...] = rng.integers(limits[name], size=array.shape)
    return problem


def cases(path, sizes=None):
    """Each distinct test, with each schedule and target. `sizes` replace the tests' own."""
    script, sizes = xform.load(path), sizes or {}
    tests = [replace(t, sizes={name: sizes.get(name, old) for name, old in t.sizes.items()}) for t in script.file.tests]
    for test in (test for at, test in enumerate(tests) if test not in tests[:at]):
        for target in CARDS:
            schedules = [s.name for s in script.file.schedules_for(test.kernel) if target in s.targets or not s.targets]
            yield from (Case(script, test, schedule, target) for schedule in schedules or ["auto"])


def _agrees(case, tuned_for):
    start = time.process_time()
    try:
        errors, forms = zip(*(case.run(trial, tuned_for) for trial in (IN_ORDER, SHUFFLED)), strict=True)
        verdict, detail = "ok" if max(errors) <= 1 else "WRONG", f"error {max(errors):.2f} of the limit"
        detail += "".join(f"; not calibrated: {form}" for form in uncalibrated(set().union(*forms)))
    except (Fault, Unsupported, xform.XformError) as fault:
        verdict, detail = type(fault).__name__, str(fault)
    print(f"{verdict} {case}: {detail} ({time.process_time() - start:.0f} s)", flush=True)
    return verdict == "ok"


def sizes(text):
    return {name.strip(): int(value) for name, value in (pair.split("=") for pair in text.split(","))}


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scripts", nargs="*", default=BUNDLED)
    parser.add_argument("--only", type=re.compile, default="", help="a pattern for 'KERNEL SCHEDULE TARGET SIZES'")
    parser.add_argument("--sizes", type=sizes, help="replace those of the scripts' tests")
    parser.add_argument("--tuned-for", type=sizes, help="run the steps that `auto` writes for these sizes")
    options = parser.parse_args(words)
    try:
        found = [case for path in options.scripts for case in cases(path, options.sizes)]
    except xform.XformError as error:
        parser.exit(2, f"{error}\n")
    with warnings.catch_warnings(action="ignore", category=xform.SlowPathWarning):  # the arguments are on the host
        results = [_agrees(case, options.tuned_for) for case in found if options.only.search(str(case))]
    print(f"{sum(results)} of {len(results)} agree with NumPy" if results else "no test matches")
    return int(not results or not all(results))


if __name__ == "__main__":
    sys.exit(main())
