"""The files that users hand in. Each kind is declared in kinds/, and opening.py opens a file of any kind."""
