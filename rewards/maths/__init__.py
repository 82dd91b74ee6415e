"""The maths grader: it extracts an answer, normalises it, and compares it with the gold."""
