"""Distributions as functions of standard normal noise."""
