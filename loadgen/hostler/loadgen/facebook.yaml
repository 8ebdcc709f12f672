# The training jobs of Facebook's seven services, after Hazelwood et al., "Applied Machine Learning at
# Facebook" (HPCA 2018). The paper gives the hardware and orders of magnitude, quoted beside each
# service from second-hand notes on it. Every exact figure here is our own.
#
# `gpus`, `gpu_memory` and `cpus` are shares: of a node's GPUs, of one card's memory, and of a node's
# cores. So the mix fits any cluster. `every` and `runs_for` are means.

cluster: 1x8x64
duration: 90d

services:
  news-feed:      # two-socket CPUs, daily, for many hours
    every: 1d
    runs_for: 10h
    cpus: 0.25
    epochs: 10

  facer:          # GPUs and one-socket CPUs, every so many photos, for seconds
    every: 30m
    runs_for: 20s
    gpu_memory: 0.125
    epochs: 3

  lumos:          # GPUs, every few months, for many hours
    every: 90d
    runs_for: 16h
    gpus: 1.0
    epochs: 90

  search:         # hardware varies, hourly, for a few hours
    every: 1h
    runs_for: 2h
    cpus: 0.1
    epochs: 5

  translation:    # GPUs, weekly, for days
    every: 7d
    runs_for: 2d
    gpus: 0.5
    epochs: 30

  sigma:          # two-socket CPUs, several times a day, for a few hours
    every: 6h
    runs_for: 3h
    cpus: 0.25
    epochs: 100

  speech:         # GPUs, weekly, for many hours
    every: 7d
    runs_for: 18h
    gpus: 0.25
    epochs: 20
