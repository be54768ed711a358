"""Runs Nsight Compute (ncu), reads its reports, and turns the hardware counters into findings."""
