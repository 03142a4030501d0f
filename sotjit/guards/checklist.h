/* A checklist is a list of ints: the number of registers, then for each instruction its operation, its
 * number of operands and the operands. Operand i >= 0 is a register and ~i is a constant. Register 0
 * holds the state, and each read fills the next one. A read that raises counts as a failed check.
 */

#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#pragma GCC visibility push(hidden)

/* In the order of `Opcode` in compiler.py. SKIP passes as many registers as its operand says, and
 * ANCHOR enters the group of a fast path that has a register's object as its anchor. */
enum { ITEM, ATTRIBUTE, METHOD, LOOKUP, DICT, LENGTH, CALL, HAS_TYPE, IS, IS_NOT, REFERS, EQUAL,
       LACKS, TRUE, FALSE, BODY, SKIP, ANCHOR };

#define OPERAND(at) (code[at] < 0 ? constants[~code[at]] : registers[code[at]])
#define REFERENT(reference) (((PyWeakReference *)(reference))->wr_object) /* None once it is dead. */

/* Where a function, a cell or a class keeps the attribute, or NULL. */
PyObject **field_of(PyObject *owner, PyObject *name);

/* fast_path.c */

typedef struct Recording Recording;

int load_field_names(void);
void set_deciding_words(PyObject *paths);
/* `seen` is a dict in which a checklist's recordings note the words that change, to avoid them. */
Recording *begin_recording(const int *code, Py_ssize_t length, PyObject *seen, int may_anchor);
/* Notes an instruction that has just succeeded. */
void record(Recording *recording, const int *code, PyObject **constants, PyObject **registers);
/* Frees the recording. With `is_whole`, it gives the fast path, as bytes; otherwise NULL. */
PyObject *end_recording(Recording *recording, int is_whole);
/* Fills the registers that a group has settled, and gives the fast path's instructions. It gives NULL if
 * the anchor or a witness has changed. */
const int *enter_group(PyObject *fast_path, PyObject *seen, int number, PyObject *anchor,
                       PyObject **registers);

#pragma GCC visibility pop
