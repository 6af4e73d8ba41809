# @package _global_
defaults:
  - /tuned/finrl_market
  - override /env: shares
  - override /loss: ddpg
