"""The wording of verdicts."""

from typing import NamedTuple

from torchrl_suft.experiments.formatting import format_score, format_text
from torchrl_suft.experiments.report.comparisons import Comparison, ComparisonFamily, Outcome

MAX_NAMED_ENVS = 3
SUFT_OUTCOMES = {"better": "SUFT helps", "worse": "SUFT hurts"}


class Verdict(NamedTuple):
    outcome: Outcome
    headline: str
    evidence: str


def format_p_value(p_value: float) -> str:
    return f"{p_value:.2g}" if p_value >= 1e-4 else f"{p_value:.0e}"


def format_reference(comparison: Comparison) -> str:
    reference = comparison.reference
    return f"the best control ({reference.name})" if reference.is_control else reference.name


def format_outcome(comparison: Comparison, outcome: Outcome) -> str:
    if outcome in ("too few seeds", "constant scores"):
        return f"inconclusive ({outcome})"
    if comparison.candidate.is_suft and not comparison.reference.is_control:
        return SUFT_OUTCOMES.get(outcome, outcome)
    return outcome


def make_verdict(comparison: Comparison, family: ComparisonFamily) -> Verdict:
    env = comparison.envs[0] if len(comparison.envs) == 1 else None
    outcome = comparison.get_outcome(env, family.threshold)
    significance = comparison.get_significance(env)
    threshold = f"threshold {family.threshold:.2g}"
    conclusion = "inconclusive"
    if outcome == "too few seeds":
        evidence = (
            f"It takes {family.required_seed_count} seeds per arm at {threshold}, "
            f"and one arm has {min(map(comparison.count_seeds, comparison.envs))}."
        )
    elif significance is None:
        evidence = f"Each arm has the same score on every seed ({threshold})."
    else:
        conclusion = format_outcome(comparison, outcome)
        evidence = f"p = {format_p_value(significance.p_value)}, {threshold}."
        if env:
            arms = comparison.candidate, comparison.reference
            medians = " against ".join(format_score(arm.get_median(env)) for arm in arms)
            evidence = f"Median score {medians}, {evidence}"
        else:
            conclusion += " overall"
            evidence += _format_env_outcomes(comparison, family.threshold)
    subject = f"{comparison.candidate.name} against {format_reference(comparison)}"
    headline = f"Verdict on {subject}: {conclusion}."
    return Verdict(outcome, format_text(headline), format_text(evidence))


def _format_env_outcomes(comparison: Comparison, threshold: float) -> str:
    outcomes = {env: comparison.get_outcome(env, threshold) for env in comparison.envs}
    env_lists = {
        "Better on": [env for env in outcomes if outcomes[env] == "better"],
        "Worse on": [env for env in outcomes if outcomes[env] == "worse"],
        "Not tested on": [env for env in outcomes if env not in comparison.testable_envs],
    }
    text = ""
    for prefix, envs in env_lists.items():
        if len(envs) > MAX_NAMED_ENVS:
            text += f" {prefix} {len(envs)} of {len(outcomes)} envs."
        elif envs:
            text += f" {prefix} {', '.join(envs)}."
    return text
