"""The global tracker, and Megatron's seeds for it."""

from __future__ import annotations

from .._arguments import integer, refuse_options
from .generators import generator_of
from .layout import rank_and_size
from .tracker import MODEL_PARALLEL, RNGStatesTracker

_TRACKER = RNGStatesTracker()


def get_data_parallel_rng_tracker_name() -> str:
    return "data-parallel-rng"


def get_expert_parallel_rng_tracker_name() -> str:
    return "expert-parallel-rng"


def get_cuda_rng_tracker() -> RNGStatesTracker:
    """The tracker that ``model_parallel_cuda_manual_seed`` fills. It is always the same object."""
    return _TRACKER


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

    Ranks that are not given come from ``initialize_model_parallel``. The streams are replaced
    whatever ``force_reset_rng`` says, and the three other switches must be off.
    """
    operation = "model_parallel_cuda_manual_seed"
    refuse_options(
        operation,
        te_rng_tracker=te_rng_tracker,
        inference_rng_tracker=inference_rng_tracker,
        use_cudagraphable_rng=use_cudagraphable_rng,
    )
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
    _TRACKER.set_states(draft._states)
    _TRACKER._seeds = draft._seeds
    generator_of(draft.device).set_default_state(
        draft._states[get_data_parallel_rng_tracker_name()]
    )
