"""A verdict as prose, for a model or a terminal."""

from collections.abc import Iterator, Mapping

from coda_agent.evaluator.verdict import Failure, FailureKind, Launch, Profile, Verdict

_HEADLINES: dict[FailureKind, str] = {
    "program": "Rejected: the program is outside the language.",
    "outputs": "Incorrect: the outputs are not those of the reference.",
    "algebra": "Incorrect: the algebra differs from the reference's. Both ran in fp64, so this is not rounding.",
    "rounding": "Incorrect: the algebra is right, but the program loses more precision than PyTorch does.",
    "lowering": "Not accepted: the algebra is right, but the compiled kernels do not follow the program.",
    "compiler": "Not accepted: the program is valid, but it did not compile or run.",
    "timing": "Not accepted: the measured time cannot be true.",
    "timeout": "Not accepted: the evaluation ran out of time.",
    "memory": "Not accepted: the evaluation ran out of memory.",
    "crash": "Not accepted: the evaluation crashed.",
}
_OURS = "This is a fault in coda-agent or the machine, not in the program. Another way of writing it may avoid it."

# A good kernel sustains about 70% of a data sheet's peak, so only a share well below that is worth a remark.
_FAR_FROM_ROOFLINE = 0.45
_WORTH_ADVICE = 0.05  # of the program's time
_HARMLESS_SPILL_BYTES = 300

_ESTIMATE = (
    "With no GPU the time is a roofline. Hints (`tile=`, `schedule=`) cannot change it: "
    "only fewer blocks, operations or bytes can."
)


def feedback(verdict: Verdict) -> str:
    if verdict.failure:
        lines = list(_failure(verdict.failure))
    else:
        lines = [headline(verdict)]
        for profile in verdict.profiles:
            lines += _profile(profile)
        lines += dict.fromkeys(f"- {tip}" for profile in verdict.profiles for tip in _advice(profile))
        if verdict.profiles and not verdict.measured:
            lines.append(_ESTIMATE)
    return "\n".join([*lines, *(f"Note: {note}" for note in verdict.notes)])


def headline(verdict: Verdict) -> str:
    """The verdict in one line."""
    if verdict.failure:
        return _HEADLINES[verdict.failure.kind]
    correct = f"Correct, in {verdict.passes} block{'' if verdict.passes == 1 else 's'}"
    if verdict.time_us is None:
        return f"{correct}."
    if verdict.speedup is None:
        return f"{correct}. Not timed; the roofline estimate is {verdict.time_us:,.1f} us."
    return f"{correct}: {verdict.time_us:,.1f} us on {verdict.device}, {verdict.speedup:.2f}x the fastest baseline."


def describe_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items()) or "the task's shape"


def describe_launch(launch: Launch) -> str:
    roofline = f"{launch.roofline_us:,.1f} us"
    if launch.time_us:
        facts = [f"{launch.time_us:,.1f} us, {launch.roofline_us / launch.time_us:.0%} of its roofline ({roofline})"]
    else:
        facts = [f"estimate {roofline}"]
    facts += [f"{launch.bound}-bound", f"{launch.bytes / 1e6:,.1f} MB"]
    if launch.flops:
        facts.append(f"{launch.flops / 1e9:,.1f} GFLOP")
    if launch.registers is not None:
        spills = f"{launch.spill_bytes} bytes spilled" if launch.spill_bytes else "no spills"
        facts += [f"{launch.registers} registers", spills]
    epilogue = f"; {launch.epilogue}" if launch.epilogue else ""
    return f"line {launch.line}, {launch.kind} on {launch.backend}: {', '.join(facts)}{epilogue}"


def _failure(failure: Failure) -> Iterator[str]:
    yield _HEADLINES[failure.kind]
    yield failure.message
    if failure.ours:
        yield _OURS


def _profile(profile: Profile) -> Iterator[str]:
    if profile.measured:
        rivals = "".join(f", {name} {time:,.1f} us" for name, time in profile.baselines_us.items())
        yield f"At {describe_sizes(profile.sizes)}: this program {profile.time_us:,.1f} us{rivals}."
    else:
        yield f"At {describe_sizes(profile.sizes)} (estimates):"
    for launch in profile.launches:
        yield f"  {describe_launch(launch)}"


def _advice(profile: Profile) -> Iterator[str]:
    has_product = any(launch.kind == "gemm" for launch in profile.launches)
    for launch in profile.launches:
        share = (launch.time_us or launch.roofline_us) / (profile.time_us or 1)
        if share >= _WORTH_ADVICE:
            yield from (f"Line {launch.line}: {tip}" for tip in _launch_advice(launch, share, has_product))
        yield from launch.conversions


def _launch_advice(launch: Launch, share: float, has_product: bool) -> Iterator[str]:
    if launch.kind == "tiles" and has_product:
        yield (
            f"a `tiles` block is an extra trip through memory, and takes {share:.0%} of the time. Can its work move "
            "into a product's epilogue? A row scale commutes with the next product, and a reduction can be taken "
            "where its input is made."
        )
    if launch.kind == "copy" and launch.backend != "torch":
        yield f"an operand's rows are not 16-byte aligned, so it is copied first, which takes {share:.0%} of the time."
    elif launch.kind == "copy":
        yield f"a view had to be copied, which takes {share:.0%} of the time. Use the tensor as it is, or transposed."
    if launch.kind == "gemm" and launch.reason:
        yield f"not on the Hopper back end: {launch.reason}"
    if (launch.spill_bytes or 0) > _HARMLESS_SPILL_BYTES or launch.serialized_wgmma:
        symptom = "the matrix instructions are serialized" if launch.serialized_wgmma else "they spill"
        # Where there are times, the tuner has already tried both schedules.
        hint = ', or try `schedule="cooperative"`' if launch.backend == "hopper" and not launch.time_us else ""
        yield f"registers are short, so {symptom}. Keep fewer full tiles alive at once{hint}."
    if launch.kind == "gemm" and launch.time_us and launch.roofline_us < _FAR_FROM_ROOFLINE * launch.time_us:
        yield (
            "far from its roofline. Load and store fewer full tiles, and do arithmetic that is the same along a row "
            "between blocks. Hints rarely help, since the compiler has timed its plans."
        )
