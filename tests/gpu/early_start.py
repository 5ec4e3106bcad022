"""What a kernel may do while the one ahead of it in the stream is still running.

Every kernel is launched so that it can start early. One that touched a tensor before it waited
would race only now and then, so a run on a GPU is a weak check. This follows the PTX's branches.
"""

import re

# Writes, asynchronous copies and loads of floats. The kernel's own tables are integers.
TOUCHES_A_TENSOR = re.compile(r"(st|red|atom|cp)\.\S*global|ld\.global\S*\.f\d")
LABEL = re.compile(r"(\$L__\w+):")
JUMP = re.compile(r"bra(?:\.uni)?\s+(\$L__\w+);")


# A launch behind one of its own call, which has waited, may draw work and have TMA load its inputs.
LOADS_INPUTS = re.compile(r"cp\.async\.bulk\.tensor\S*\.shared::cluster\.global|atom\.global\.inc")


def accesses_before_waiting(ptx: bytes, wait: str = "griddepcontrol.wait") -> list[str]:
    lines = [line.strip() for line in ptx.decode().partition(".entry")[2].splitlines()]
    labels = {found[1]: at for at, line in enumerate(lines) if (found := LABEL.match(line))}
    assert not any(line.startswith("brx") for line in lines), "a table of jumps is not followed"
    reached, ahead = set(), [0]
    while ahead:
        if (at := ahead.pop()) in reached or at == len(lines):
            continue
        reached.add(at)
        if jump := JUMP.search(lines[at]):
            ahead.append(labels[jump[1]])
        if not lines[at].startswith((wait, "bra", "ret;", "trap;", "exit;")):
            ahead.append(at + 1)
    return [lines[at] for at in sorted(reached) if TOUCHES_A_TENSOR.search(lines[at])]
