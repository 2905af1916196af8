"""Triton's interpreter replaces the whole language anew at each call within a kernel. Once a launch is enough."""

from importlib.util import find_spec


def patch_once_a_launch():
    if not find_spec("triton"):
        return
    from triton.runtime import interpreter

    patched, patch, launch = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_if_new(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_if_new, launch_afresh
