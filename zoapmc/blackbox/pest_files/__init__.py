"""Readers of the files of a PEST data set, as the PEST++ manual and source define them.

Every option and column records whether it was read, so that the rest can be listed as unused.
"""
