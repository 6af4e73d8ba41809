# @package _global_
defaults: [btgym_unreal/ppo]
