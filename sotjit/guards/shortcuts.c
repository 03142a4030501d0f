/* Shortens a checklist that has passed, as most of it is about modules, classes and their functions.
 *
 * An instruction is settled if its operands are constants or settled, and a few words of memory decide
 * its result: a field, or the version of a dict or a type. Those words are witnesses. While they stay
 * the same, so does the result. They are checked in order and with no Python code in between, so each
 * lies in an object that the earlier ones show to be alive. A shortcut itself keeps nothing alive.
 */

#include "checklist.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations" /* For `ma_version_tag`. */

typedef struct {
    const void *address;
    uint64_t word;
} Witness;

typedef struct {
    Py_ssize_t number;
    PyObject *object;
} Load; /* A settled register that the other instructions read. */

typedef struct {
    Py_ssize_t witnesses, loads; /* These follow, and then the instructions. */
} Shortcut;

enum { UNSETTLED, SETTLED, LOADED };

struct Recording {
    Shortcut counts;
    Py_ssize_t length, filled, skipped;
    PyObject *restless;
    const void *changed;
    Witness *witnesses;
    Load *loads;
    int *code;
    char states[]; /* Of the registers. */
};

enum { CODE, GLOBALS, BUILTINS, CLOSURE, DEFAULTS, KEYWORD_DEFAULTS, CONTENTS, NAMES };
static PyObject *names[NAMES];

int load_field_names(void) {
    const char *texts[NAMES] = {"__code__",     "__globals__",    "__builtins__", "__closure__",
                                "__defaults__", "__kwdefaults__", "cell_contents"};
    for (int k = 0; k < NAMES; k++)
        if (!(names[k] = PyUnicode_InternFromString(texts[k]))) return -1;
    return 0;
}

PyObject **field_of(PyObject *owner, PyObject *name) {
    if (PyCell_Check(owner)) return name == names[CONTENTS] ? &((PyCellObject *)owner)->ob_ref : NULL;
    if (!PyFunction_Check(owner)) return NULL;
    PyFunctionObject *function = (PyFunctionObject *)owner;
    return name == names[CODE]               ? &function->func_code
           : name == names[GLOBALS]          ? &function->func_globals
           : name == names[BUILTINS]         ? &function->func_builtins
           : name == names[CLOSURE]          ? &function->func_closure
           : name == names[DEFAULTS]         ? &function->func_defaults
           : name == names[KEYWORD_DEFAULTS] ? &function->func_kwdefaults
                                             : NULL;
}

static uint64_t word_at(const void *address) {
    uint64_t word;
    memcpy(&word, address, sizeof word);
    return word;
}

static int witness(Recording *self, const void *address) {
    if (address == self->changed) return 0;
    for (Py_ssize_t k = self->counts.witnesses - 1; k >= 0; k--)
        if (self->witnesses[k].address == address) return self->witnesses[k].word == word_at(address);
    for (Py_ssize_t k = 0; k < PyList_GET_SIZE(self->restless); k++)
        if (PyLong_AsVoidPtr(PyList_GET_ITEM(self->restless, k)) == address) return 0;
    self->witnesses[self->counts.witnesses++] = (Witness){address, word_at(address)};
    return 1;
}

static int witness_contents(Recording *self, PyObject *container) {
    if (!witness(self, &container->ob_type)) return 0;
    if (PyTuple_CheckExact(container)) return witness(self, &((PyVarObject *)container)->ob_size);
    /* An instance's dict that shares its keys can change with no new version. */
    PyDictObject *dict = (PyDictObject *)container;
    return PyDict_CheckExact(container) && !dict->ma_values && witness(self, &dict->ma_version_tag);
}

/* Whether witnesses decide it. `second` is a constant unless the instruction compares identities. */
static int settle(Recording *self, int operation, PyObject *first, PyObject *second) {
    PyObject **field;
    switch (operation) {
    case ITEM:
        if (!PyTuple_CheckExact(first) || !PyLong_CheckExact(second))
            return PyUnicode_CheckExact(second) && witness_contents(self, first);
        Py_ssize_t index = PyLong_AsSsize_t(second);
        return index >= 0 && witness_contents(self, first) &&
               witness(self, &PyTuple_GET_ITEM(first, index));
    case LACKS:
        return PyDict_CheckExact(first) && PyUnicode_CheckExact(second) && witness_contents(self, first);
    case LENGTH: return witness_contents(self, first);
    case ATTRIBUTE:
        field = field_of(first, second);
        return field && witness(self, &first->ob_type) && witness(self, field);
    case LOOKUP:
        return PyType_Check(first) && ((PyTypeObject *)first)->tp_version_tag &&
               witness(self, &((PyTypeObject *)first)->tp_version_tag);
    case HAS_TYPE: return witness(self, &first->ob_type);
    case EQUAL: return first == second && (PyUnicode_CheckExact(first) || PyLong_CheckExact(first));
    case TRUE: case FALSE: return PyBool_Check(first);
    default: return operation == IS || operation == IS_NOT;
    }
}

Recording *begin_recording(const int *code, Py_ssize_t length, PyObject *restless,
                           const void *changed) {
    Recording *self = PyMem_Calloc(1, sizeof(Recording) + *code);
    /* An instruction has at least three ints, and adds at most three witnesses or one SKIP. */
    char *memory = PyMem_Malloc(length * (sizeof(Witness) + 2 * sizeof(int)) + *code * sizeof(Load));
    if (!self || !memory) return PyMem_Free(self), PyMem_Free(memory), NULL;
    self->witnesses = (Witness *)memory;
    self->loads = (Load *)(self->witnesses + length);
    self->code = (int *)(self->loads + *code);
    self->restless = restless, self->changed = changed, self->filled = 1;
    return self;
}

void record(Recording *self, const int *code, PyObject **constants, PyObject **registers) {
    int count = code[1], is_read = code[0] <= CALL, is_settled = 1;
    for (int k = 2; k < 2 + count; k++) is_settled &= code[k] < 0 || self->states[code[k]];
    if (code[0] == DICT) {
        is_settled = code[2] < 0 && PyModule_CheckExact(OPERAND(2));
    } else if (is_settled) {
        is_settled = (count == 1 || code[3] < 0 || code[0] == IS || code[0] == IS_NOT) &&
                     settle(self, code[0], OPERAND(2), count > 1 ? OPERAND(3) : NULL);
    }
    if (is_read) self->states[self->filled++] = is_settled;
    if (is_settled) {
        self->skipped += is_read;
        return;
    }
    for (int k = 2; k < 2 + count; k++)
        if (code[k] >= 0 && self->states[code[k]] == SETTLED) {
            self->states[code[k]] = LOADED;
            self->loads[self->counts.loads++] = (Load){code[k], registers[code[k]]};
        }
    if (is_read && self->skipped) {
        memcpy(self->code + self->length, (int[]){SKIP, 1, (int)self->skipped}, 3 * sizeof(int));
        self->length += 3, self->skipped = 0;
    }
    memcpy(self->code + self->length, code, (2 + count) * sizeof(int));
    self->length += 2 + count;
}

PyObject *end_recording(Recording *self, int is_whole) {
    const void *parts[] = {&self->counts, self->witnesses, self->loads, self->code};
    size_t sizes[] = {sizeof(Shortcut), self->counts.witnesses * sizeof(Witness),
                      self->counts.loads * sizeof(Load), self->length * sizeof(int)};
    Py_ssize_t total = sizes[0] + sizes[1] + sizes[2] + sizes[3];
    PyObject *shortcut = is_whole ? PyBytes_FromStringAndSize(NULL, total) : NULL;
    for (size_t k = 0, at = 0; shortcut && k < 4; at += sizes[k++])
        memcpy(PyBytes_AS_STRING(shortcut) + at, parts[k], sizes[k]);
    PyMem_Free(self->witnesses);
    PyMem_Free(self);
    return shortcut;
}

const int *take_shortcut(PyObject *bytes, PyObject **registers, const void **changed) {
    const Shortcut *shortcut = (const Shortcut *)PyBytes_AS_STRING(bytes);
    const Witness *witnesses = (const Witness *)(shortcut + 1);
    const Load *loads = (const Load *)(witnesses + shortcut->witnesses);
    for (Py_ssize_t k = 0; k < shortcut->witnesses; k++)
        if (word_at(witnesses[k].address) != witnesses[k].word)
            return *changed = witnesses[k].address, NULL;
    for (Py_ssize_t k = 0; k < shortcut->loads; k++)
        registers[loads[k].number] = Py_NewRef(loads[k].object);
    return (const int *)(loads + shortcut->loads);
}
