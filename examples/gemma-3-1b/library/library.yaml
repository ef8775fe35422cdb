# A library of kernels, made by `coda-agent optimize`.
format: 1
