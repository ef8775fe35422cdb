"""Which thread holds which element in a Hopper epilogue, how tiles lie in shared memory, and what moving them costs."""
