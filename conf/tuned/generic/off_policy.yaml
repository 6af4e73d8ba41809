gamma: 0.99
sparsity: 0.0
lr: 0.001
batch_size: 256
epochs: 64.0
tau: 0.01
