"""The constants of dropout's generator, for its meaning and for its kernels, whose compiler imports no PyTorch."""

# Each is odd, and below 2^31 so that its product with a 32-bit word fits PyTorch's int64.
LOW_STEP, HIGH_STEP = 0x61C88647, 0x3C6EF35F  # what the counter's two words are multiplied by
FIRST_FACTOR, SECOND_FACTOR = 0x735A2D97, 0x53C5CA59
