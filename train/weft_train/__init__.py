"""Trains DFlash and Weaver drafters for weft. See docs/training.md."""
