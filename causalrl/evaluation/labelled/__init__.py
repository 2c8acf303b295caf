"""Labelled arrays over draws, worlds, people and times: their axes, and what goes in and out."""
