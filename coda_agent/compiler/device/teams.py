"""A team of thread blocks that hold one row of tiles side by side, and share its statistics through global memory.

Each consumer has a mailbox of 64-bit words: a greeting from each member, and then two buffers that it fills in turn.
A word of a buffer is one field of one row together with the turn's number, so a reader needs no flag and no fence: it
reads until every word is of this turn.

Nothing clears a mailbox before the launch. So each consumer clears its own buffers, and then greets the others.
Whoever is greeted wipes the greeting, which therefore never outlives a launch. Other data equal it once in 2^64.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from coda_agent.compiler.device import marks
from coda_agent.compiler.device.versions import barrier

MOST_MEMBERS = gl.constexpr(32)
ROWS = gl.constexpr(64)
GREETING = gl.constexpr(0x7F9C_A5E3_7FD1_3B67)  # as floats of any width, mostly NaNs that no arithmetic makes
THREADS = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def locate(tile, row_tiles, SIZE: gl.constexpr, BATCHED: gl.constexpr):
    """A tile's batch, row and column. The grid is a multiple of SIZE, so a thread block keeps its column."""
    row, batch = (tile.to(gl.uint32) // SIZE).to(gl.int32), 0
    if BATCHED:
        batch = (row.to(gl.uint32) // row_tiles.to(gl.uint32)).to(gl.int32)
    return batch, row - batch * row_tiles, tile - row * SIZE


@gluon.jit
def greet(mail, rank, SIZE: gl.constexpr, PITCH: gl.constexpr, WORDS: gl.constexpr):
    """`mail` is the first member's mailbox, and the next member's is PITCH further on."""
    threads = gl.arange(0, 128, THREADS)
    for first in gl.static_range(MOST_MEMBERS, WORDS, 128):
        gl.store(mail + rank * PITCH + first + threads, 0)
    barrier()
    RELEASE: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.release.gpu.global.b64 [$1], $2; }"
    operands = [mail + threads * PITCH + rank, gl.to_tensor(GREETING), (threads < SIZE).to(gl.int32)]
    gl.inline_asm_elementwise(RELEASE, "=r,l,l,r", operands, gl.int32, False, 1)


@gluon.jit
def await_greetings(own, SIZE: gl.constexpr):
    WAIT: gl.constexpr = (
        "{ .reg .pred p; .reg .b64 word; setp.eq.b32 p, $3, 0; @p bra done;"
        " again: ld.acquire.gpu.global.b64 word, [$1]; setp.ne.b64 p, word, $2; @p bra again;"
        " st.global.b64 [$1], 0; done: }"
    )
    threads = gl.arange(0, 128, THREADS)
    operands = [own + threads, gl.to_tensor(GREETING), (threads < SIZE).to(gl.int32)]
    gl.inline_asm_elementwise(WAIT, "=r,l,l,r", operands, gl.int32, False, 1)
    marks.statement("bar.warp.sync -1;")


@gluon.constexpr_function
def side_by_side(size):
    """Rows lie as in an accumulator, and members across the four lanes that share a row."""
    ranks = max(4, 1 << (size - 1).bit_length())
    registers = [[8, 0], *([0, bit] for bit in (4, 8, 16) if bit < ranks)]
    lanes, warps = [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [ROWS.value, ranks])


@gluon.constexpr_function
def polling(fields, count):
    """Reads a thread's words at once, `fields` at each of `count` addresses; and then again those that are late."""
    total = fields * count
    loads = [
        f"ld.relaxed.gpu.global.b64 word{at}, [${total + at % count} + {at // count * ROWS.value * 8}];"
        for at in range(total)
    ]
    lines = [f"{{ .reg .pred late, any; .reg .b64 word<{total}>; .reg .b32 turn;", *loads, "again: mov.pred any, 0;"]
    for at, load in enumerate(loads):
        lines.append(f"mov.b64 {{${at}, turn}}, word{at}; setp.ne.b32 late, turn, ${total + count};")
        lines.append(f"@late {load} or.pred any, any, late;")
    return " ".join([*lines, "@any bra again; bar.warp.sync -1; }"])


@gluon.constexpr_function
def polled_operands(fields, count):
    return ",".join(["=r"] * fields * count + ["l"] * count + ["r"] * count)


@gluon.constexpr_function
def words_of(fields):
    return (gl.int32,) * fields


@gluon.jit
def share(
    fields, IDENTITY: gl.constexpr, mail, rank, turn, SIZE: gl.constexpr, PITCH: gl.constexpr, WORDS: gl.constexpr
):
    """Every member's fields, each as [rows, members] in the same order for all. Turns count from 1.

    This turn's buffer was last read two turns ago, and every member had finished with it before the turn in between.
    """
    if turn == 1:
        await_greetings(mail + rank * PITCH, SIZE)
    barrier()
    buffers = mail + MOST_MEMBERS + (turn & 1) * ((WORDS - MOST_MEMBERS) // 2)
    POST: gl.constexpr = "{ .reg .b64 word; mov.b64 word, {$2, $3}; st.relaxed.gpu.global.b64 [$1], word; }"
    for index in gl.static_range(len(fields)):
        places = buffers + rank * PITCH + index * ROWS + gl.arange(0, ROWS, fields[index].type.layout)
        bits = fields[index].to(gl.int32, bitcast=True)
        gl.inline_asm_elementwise(POST, "=r,l,r,r", [places, bits, turn], gl.int32, False, 1)
    LAYOUT: gl.constexpr = side_by_side(SIZE)
    COUNT: gl.constexpr = LAYOUT.shape[1] // 2
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    ranks = gl.arange(0, LAYOUT.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    words = gl.inline_asm_elementwise(
        polling(len(fields), COUNT),
        polled_operands(len(fields), COUNT),
        [buffers + (gl.minimum(ranks, SIZE - 1) * PITCH + rows), turn],
        words_of(len(fields)),
        False,
        COUNT,
    )
    everyones = ()
    for index in gl.static_range(len(fields)):
        everyones += (gl.where(ranks < SIZE, words[index].to(fields[index].dtype, bitcast=True), IDENTITY[index]),)
    return everyones
