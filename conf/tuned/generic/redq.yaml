gamma: 0.99
sparsity: 0.0
batch_size: 256
epochs: 64.0
alpha_init: 0.2
