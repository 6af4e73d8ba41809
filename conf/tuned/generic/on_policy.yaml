gamma: 0.99
sparsity: 0.0
lmbda: 0.95
lr: 0.001
batch_size: 256
