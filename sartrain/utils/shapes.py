"""Padding of tensor shapes."""


def round_up_to_power_of_two(count: int) -> int:
    """Powers of two limit the number of distinct shapes, and so of CUDA graphs and cuDNN plans."""
    return 1 << max(count - 1, 0).bit_length()
