"""Keeping load off a database.

Each of these is a participant that may hold a call back before it sends anything. The health gate
refuses calls during an outage, and lets one at a time probe. A contention key queues the calls that
name it.
All of them work within one process, and none changes a statement.
"""
