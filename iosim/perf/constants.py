"""How well a kernel uses a card. The defaults describe a kernel that wastes nothing."""

from typing import NamedTuple


class Constants(NamedTuple):
    """A `cost` is a regression weight on the work's time at the calibrated rate. It is no physical
    efficiency: one below 1 says that its term is hidden behind others, or counted too high.
    A fit holds only `tensor_cost` and `hbm_cost` at 1 or more: holding the others predicts worse.
    """

    tensor_cost: float = 1.0  # of the GEMMs
    softmax_cost: float = 1.0  # of all the work on a score, relative to its exponential
    ragged_cost: float = 0.0  # added to that, if every iteration checks for the end of the keys
    shared_cost: float = 1.0  # of reading and writing shared memory
    load_cost: float = 1.0  # of fetching an iteration's tiles into one SM
    saturating_warps: float = 0.0  # warps that each scheduler needs to hide their stalls
    step_kilocycles: float = 0.0  # barriers and waits in each iteration
    edge_cost: float = 0.0  # extra, in iterations, for a tile cut by the mask or the last key
    task_kilocycles: float = 0.0  # latency of a work tile's prologue and epilogue
    output_cost: float = 0.0  # added to that for each element of its O, relative to an exponential
    ends_cost: float = 1.0  # of the prologue's and epilogue's bytes, at the rate of one SM
    burst_cost: float = 0.0  # of the epilogues' stores at L2's rate: blocks end together
    helper_us: float = 0.0  # what a launch without a loop takes beyond an empty one
    helper_cost: float = 1.0  # of the bytes of a launch without a loop, at the rate of one SM
    part_cost: float = 0.0  # memory latencies that combining waits for each split's result
    power_cost: float = 1.0  # of the clock that the calibration's GEMMs lose on a full card
    l2_cost: float = 1.0  # of the bytes between L2 and the SMs
    hbm_cost: float = 1.0  # of the bytes through HBM
    ramp_us: float = 0.0  # that a launch loses while memory gets up to its full rate and drains
    uneven_cost: float = 0.0  # of memory's time: added while some SMs hold fewer blocks than others
    half_sector_cost: float = 0.0  # added to hbm_cost where rows of scores start in mid-sector
    start_us: float = 0.0  # what a launch with a main loop takes beyond an empty one
    append_cost: float = 0.0  # of copying new keys and values to a cache, if the call does
    warm_l2_share: float = 0.0  # of L2 that keeps warm inputs, if not the architecture's share
    rescale_cost: float = 0.0  # of shrinking one element of O, relative to an exponential
    chain_cost: float = 1.0  # of an iteration's own work, where each warp does its parts in turn
    mask_cost: float = 0.0  # instructions for a score in a tile that the mask cuts
    start_kilocycles: float = 0.0  # small launches around the main one, which go by the clock
    warm_partition_share: float = 0.0  # as warm_l2_share, but of one partition: each has a copy
    lock_cost: float = 0.0  # of one key tile's whole loop: blocks queue for each tile of dQ in turn
    early_us: float = 0.0  # that it saves by starting before the work ahead of it has ended

    form_cost: float = 0.0  # added to softmax_cost for one call: `with_forms` sets it, and no fit
    cut_cost: float = 0.0  # the same, in the tiles that a mask function cuts
    l2_wait: float = 0.0  # the same: the share of an iteration added by a mask's tile from L2
    hbm_wait: float = 0.0  # and by one from HBM
