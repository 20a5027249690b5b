"""Schedules for Ascend's vector cores."""

from foldry.schedules.ascend.preset import AscendSchedule as AscendSchedule
