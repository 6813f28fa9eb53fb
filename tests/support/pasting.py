"""Carry out a printed command on a simulated node."""

import re
import shlex
import subprocess

# These act on a real kernel or boot image, so the test plays their part.
PLAYED_BY_THE_TEST = ("modprobe", "nvidia-modprobe", "update-initramfs", "ldconfig", "depmod", "driverctl")
RUN_FOR_REAL = ("sed", "chmod", "echo", "printf", "rm")


def paste(node, command):
    """Run the commands that only edit files, with their paths moved beneath the node. Return the other commands."""
    if loop := re.fullmatch(r"for gpu in (.*?); do (.*); done", command):
        return [step for gpu in loop[1].split() for step in paste(node, loop[2].replace("$gpu", gpu))]
    played = []
    for step in command.split(" && "):
        program = shlex.split(step)[0]
        if program in PLAYED_BY_THE_TEST:
            played.append(step)
            continue
        assert program in RUN_FOR_REAL, step
        # In each of these commands, only the last word is a file.
        rooted, count = re.subn(r" ('/.*'\S*|/\S+)$", lambda path: f" {shlex.quote(str(node.root))}{path[1]}", step)
        assert count == 1, step
        subprocess.run(["sh", "-c", rooted], check=True, cwd=node.root)
    return played
