"""`rudnn replay --script`: a failure as a program that needs only torch and the kernel."""
