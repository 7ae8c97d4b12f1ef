"""The global tracker, and Megatron's seeds for it."""

from __future__ import annotations

from typing import Any

from .._arguments import integer, refuse_options
from .generators import generator_of
from .layout import rank_and_size
from .tracker import MODEL_PARALLEL, RNGStatesTracker

_TRACKER = RNGStatesTracker()


def get_data_parallel_rng_tracker_name() -> str:
    return "data-parallel-rng"


def get_expert_parallel_rng_tracker_name() -> str:
    return "expert-parallel-rng"


def _start_over(inference: bool, graph_safe: bool, *, keep_switches: bool) -> None:
    _TRACKER.reset()
    if keep_switches:
        inference = inference or _TRACKER.is_inference_rng_tracker
        graph_safe = graph_safe or _TRACKER.use_cudagraphable_rng
    _TRACKER.is_inference_rng_tracker, _TRACKER.use_cudagraphable_rng = inference, graph_safe


def initialize_rng_tracker(
    use_te_rng_tracker: bool = False,
    inference_rng_tracker: bool = False,
    use_cudagraphable_rng: bool = False,
    force_reset: bool = False,
) -> None:
    """Makes the global tracker one for inference, or a graph-safe one.

    A switch stays on until ``force_reset``, which also forgets the streams. Without that, turning
    one on for a tracker that has streams raises RuntimeError.
    """
    operation = "initialize_rng_tracker"
    refuse_options(operation, use_te_rng_tracker=use_te_rng_tracker)
    turns_on = (inference_rng_tracker and not _TRACKER.is_inference_rng_tracker) or (
        use_cudagraphable_rng and not _TRACKER.use_cudagraphable_rng
    )
    if turns_on and _TRACKER._states and not force_reset:
        raise RuntimeError(
            f"{operation}: the tracker has streams of another kind. Choose its kind before seeding "
            "it, or pass force_reset=True to forget them."
        )
    if turns_on or force_reset:
        _start_over(inference_rng_tracker, use_cudagraphable_rng, keep_switches=not force_reset)


def get_cuda_rng_tracker(
    use_te_rng_tracker: bool = False,
    inference_rng_tracker: bool = False,
    use_cudagraphable_rng: bool = False,
) -> RNGStatesTracker:
    """The tracker that ``model_parallel_cuda_manual_seed`` fills. It is always the same object.

    The switches are those of ``initialize_rng_tracker``.
    """
    initialize_rng_tracker(use_te_rng_tracker, inference_rng_tracker, use_cudagraphable_rng)
    return _TRACKER


def get_all_rng_states() -> dict[str, Any]:
    """The global tracker's ``states_``. Register a graph-safe tracker's with each CUDA graph."""
    return _TRACKER.states_


def model_parallel_cuda_manual_seed(
    seed: int,
    te_rng_tracker: bool = False,
    inference_rng_tracker: bool = False,
    use_cudagraphable_rng: bool = False,
    tp_rank: int | None = None,
    ep_rank: int | None = None,
    etp_rank: int | None = None,
    *,
    force_reset_rng: bool = False,
) -> None:
    """Seeds the device's default generator, and replaces the tracker's streams with Megatron's.

    Ranks that are not given come from ``initialize_model_parallel``. The switches are those of
    ``initialize_rng_tracker``.
    """
    operation = "model_parallel_cuda_manual_seed"
    refuse_options(operation, te_rng_tracker=te_rng_tracker)
    _TRACKER._require_no_fork(operation)
    seed = integer(operation, "seed", seed)

    def rank(axis: str, given: int | None) -> int:
        if given is None:
            return rank_and_size(axis, operation)[0]
        return integer(operation, f"{axis}_rank", given, least=0)

    # A temporary tracker, so that a refused seed leaves the global one unchanged.
    draft = RNGStatesTracker()
    draft.add(get_data_parallel_rng_tracker_name(), seed)
    draft.add(MODEL_PARALLEL, seed + 2718 + rank("tp", tp_rank))
    expert_seed = seed + 1024 + 100 * rank("ep", ep_rank) + rank("etp", etp_rank)
    draft.add(get_expert_parallel_rng_tracker_name(), expert_seed)
    _start_over(inference_rng_tracker, use_cudagraphable_rng, keep_switches=not force_reset_rng)
    _TRACKER.set_states(draft._states)
    _TRACKER._seeds = draft._seeds
    generator_of(draft.device).set_default_state(
        draft._states[get_data_parallel_rng_tracker_name()]
    )
