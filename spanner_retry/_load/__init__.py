"""Keeping load off a database.

Each of these is a participant that may hold a call back before it sends anything. The health gate
refuses calls during an outage, and lets one at a time probe. A contention key queues the calls that
name it. The learned queue does the same without a key, for attempts that keep aborting each other.
All of them work within one process, and none changes a statement.
"""
