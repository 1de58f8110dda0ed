"""Keeping a script from the user's files and from the network. See docs/development.md.

The worker, the Python processes that a script starts, and the parent's supervisor all use this
package. So it needs only the standard library.
"""
