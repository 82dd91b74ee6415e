"""The back end for a CPU, in C++. It is frozen: it adds no maths, and gets fixes but no tuning."""
