"""Runs tests on the cards of a Ray cluster.

The pool, in the command's process, sends jobs to the driver, which is the one process on this machine that
loads Ray. The driver passes each job to the actor that holds a card. Whole models go the same way (tasks.py).
"""
