/* The fast path of a checklist: replaces most guards with comparisons of a few words of memory.
 *
 * Most guards are about modules, classes and functions, which hardly ever change. For `F.relu(x)`:
 *
 *     checklist                          fast path
 *     r1 = globals["F"]; r1 is F         the version tag of `globals` is unchanged
 *     r2 = vars(F)["relu"]               the version tag of `vars(F)` is unchanged
 *     r3 = r2.__code__; r3 is code       the word at &relu->func_code is unchanged
 *     type(x) is Tensor                  type(x) is Tensor
 *
 * It is recorded during a run that passes. An instruction is *settled* if its operands are constants
 * or settled, and a few words decide its result: a field, or the version of a dict or a type. Those
 * words are its *witnesses*, and the fast path compares them in place of running it. If one has
 * changed, the whole checklist runs, and later recordings do not rely on that word.
 *
 * The shape, dtype and flags of a settled tensor, such as a parameter, are settled too. Their witnesses
 * are words of Paddle's C++ objects, which `paddle_compat/fields.py` has found.
 *
 * A fast path keeps nothing alive. Witnesses are checked in order and with no Python code in between,
 * so each lies in an object that the earlier ones show to be alive.
 *
 * An instance that an unsettled instruction finds, such as a Layer, is mostly the same in each call. It
 * is then the *anchor* of a group of witnesses, which are checked once it has been found again.
 */

#include "checklist.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations" /* For `ma_version_tag`. */

#define LASTING_INTS 256 /* A larger length is a new object, which a fast path could not load. */
#define RECENT 64 /* So many witnesses are searched for a repeat. */

typedef struct {
    const void *address;
    uint64_t word;
} Witness;

typedef struct {
    Py_ssize_t number;
    PyObject *object;
} Load; /* A settled register that the other instructions read. */

typedef struct {
    PyObject *anchor; /* The first group has none. */
    const int *finder; /* The instruction of the whole checklist that reads it. */
    Py_ssize_t witnesses, loads; /* The end of its range in each array. */
} Group;

typedef struct {
    Py_ssize_t groups, witnesses, loads; /* These follow, and then the instructions. */
} FastPath;

enum { UNSETTLED, SETTLED, LOADED };

typedef struct {
    int state, group, uses;
} Register;

struct Recording {
    FastPath counts;
    Py_ssize_t length, filled, skipped, room;
    PyObject *seen; /* By address: the word that was there, or None once that has changed. */
    int group, may_anchor;
    int is_decided; /* The next instruction only tests a value that has witnesses. */
    Group *groups;
    Witness *witnesses;
    Load *loads;
    int *owners, *code; /* Each witness's group, and the instructions. */
    Register registers[];
};

enum { CODE, GLOBALS, BUILTINS, CLOSURE, DEFAULTS, KEYWORD_DEFAULTS, CONTENTS, MRO, NAMES };
static PyObject *names[NAMES];
static PyObject *deciding_words; /* By a tensor's getter: paths as `_fields.gather` takes them. */

void set_deciding_words(PyObject *paths) {
    Py_XSETREF(deciding_words, Py_NewRef(paths));
}

int load_field_names(void) {
    const char *texts[NAMES] = {"__code__",     "__globals__",    "__builtins__", "__closure__",
                                "__defaults__", "__kwdefaults__", "cell_contents", "__mro__"};
    for (int k = 0; k < NAMES; k++)
        if (!(names[k] = PyUnicode_InternFromString(texts[k]))) return -1;
    return 0;
}

PyObject **field_of(PyObject *owner, PyObject *name) {
    if (PyCell_Check(owner)) return name == names[CONTENTS] ? &((PyCellObject *)owner)->ob_ref : NULL;
    if (PyType_Check(owner)) return name == names[MRO] ? &((PyTypeObject *)owner)->tp_mro : NULL;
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

/* Whether every recording so far has seen this same word at `address`. */
static int is_steady(Recording *self, const void *address, uint64_t word) {
    PyObject *key = PyLong_FromVoidPtr((void *)address), *now = PyLong_FromUnsignedLongLong(word);
    PyObject *before = key && now ? PyDict_SetDefault(self->seen, key, now) : NULL;
    int is_same = before && PyObject_RichCompareBool(before, now, Py_EQ) == 1;
    if (before && !is_same) PyDict_SetItem(self->seen, key, Py_None);
    PyErr_Clear();
    Py_XDECREF(key), Py_XDECREF(now);
    return is_same;
}

static int witness(Recording *self, const void *address) {
    Py_ssize_t count = self->counts.witnesses;
    for (Py_ssize_t k = count - 1; k >= 0 && k >= count - RECENT; k--)
        if (self->witnesses[k].address == address && self->owners[k] == self->group)
            return self->witnesses[k].word == word_at(address);
    if (count == self->room || !is_steady(self, address, word_at(address))) return 0;
    self->witnesses[count] = (Witness){address, word_at(address)};
    self->owners[self->counts.witnesses++] = self->group;
    return 1;
}

/* Witnesses the values of a split dict, which an instance can change with no new version tag. */
static int witness_shared_values(Recording *self, PyDictObject *dict) {
#if PY_VERSION_HEX >= 0x030D0000
    PyObject **words = (PyObject **)dict->ma_values; /* Four counts, and then the values. */
    if (!witness(self, &dict->ma_values)) return 0;
    for (int k = 0; words && k <= *(uint8_t *)words; k++)
        if (!witness(self, &words[k])) return 0;
#endif
    return 1;
}

static int is_dict(PyObject *object) {
    return PyDict_CheckExact(object) || PyODict_CheckExact(object);
}

static int witness_contents(Recording *self, PyObject *container) {
    if (PyTuple_CheckExact(container))
        return witness(self, &container->ob_type) && witness(self, &((PyVarObject *)container)->ob_size);
    PyDictObject *dict = (PyDictObject *)container;
    return is_dict(container) && witness(self, &container->ob_type) &&
           witness(self, &dict->ma_version_tag) && (!dict->ma_values || witness_shared_values(self, dict));
}

static int witness_class(Recording *self, PyTypeObject *class) {
    return class->tp_version_tag && witness(self, &class->tp_version_tag);
}

/* Witnesses the words that decide `result`, which is the getter `name` of a tensor. */
static int witness_getter(Recording *self, PyObject *tensor, PyObject *name, PyObject *result) {
    PyObject *getter = _PyType_Lookup(Py_TYPE(tensor), name);
    int is_builtin = getter && (Py_IS_TYPE(getter, &PyGetSetDescr_Type) || Py_IS_TYPE(getter, &PyMethodDescr_Type));
    PyObject *paths = is_builtin && deciding_words ? PyDict_GetItem(deciding_words, getter) : NULL;
    if (!paths || !witness(self, &tensor->ob_type) || !witness_class(self, Py_TYPE(tensor))) return 0;
    const int *at = (const int *)PyBytes_AS_STRING(paths), *end = at + PyBytes_GET_SIZE(paths) / sizeof(int);
    /* A shape needs only the virtual table, the rank, and as many sizes as it has. */
    Py_ssize_t left = PyList_Check(result) ? 2 + PyList_GET_SIZE(result) : PY_SSIZE_T_MAX;
    for (; at < end && left; at += 2 + at[1], left--) {
        const char *base = (const char *)tensor;
        for (int k = 2; k < 2 + at[1]; k++) {
            if (!base || !witness(self, base + at[k])) return 0;
            base = (const char *)word_at(base + at[k]);
        }
    }
    return 1;
}

/* Whether the only use of the register that `code` fills is the next instruction, which compares it
 * with a constant. A fast path then needs no object for it. */
static int is_only_tested(const Recording *self, const int *code) {
    const int *next = code + 2 + code[1];
    int is_test = next[0] == TRUE || next[0] == FALSE ||
                  ((next[0] == IS || next[0] == EQUAL) && next[3] < 0);
    return is_test && next[2] == self->filled && self->registers[self->filled].uses == 1;
}

/* Adds the witnesses that decide an instruction's result, or gives 0 if there are none such.
 * `second` is a constant unless the instruction compares identities. */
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
        return is_dict(first) && PyUnicode_CheckExact(second) && witness_contents(self, first);
    case LENGTH: return witness_contents(self, first) && PyObject_Size(first) <= LASTING_INTS;
    case ATTRIBUTE:
        field = field_of(first, second);
        return field && witness(self, &first->ob_type) && witness(self, field);
    case LOOKUP: return PyType_Check(first) && witness_class(self, (PyTypeObject *)first);
    case DICT:
        field = _PyObject_GetDictPtr(first);
        return field && witness(self, &first->ob_type) && witness_class(self, Py_TYPE(first)) &&
               witness(self, field);
    case HAS_TYPE: return witness(self, &first->ob_type);
    case REFERS: return witness(self, &REFERENT(second));
    case EQUAL:
        return first == second &&
               (PyUnicode_CheckExact(first) || PyLong_CheckExact(first) || PyFloat_CheckExact(first));
    case TRUE: case FALSE: return PyBool_Check(first);
    default: return operation == IS || operation == IS_NOT;
    }
}

Recording *begin_recording(const int *code, Py_ssize_t length, PyObject *seen, int may_anchor) {
    /* An instruction has at least three ints, and adds at most a SKIP and an ANCHOR. */
    size_t count = *code, sizes[] = {count * sizeof(Group), length * sizeof(Witness), count * sizeof(Load),
                                     length * sizeof(int), 4 * length * sizeof(int)};
    Recording *self = PyMem_Calloc(1, sizeof(Recording) + count * sizeof(Register));
    char *memory = PyMem_Malloc(sizes[0] + sizes[1] + sizes[2] + sizes[3] + sizes[4]);
    if (!self || !memory) return PyMem_Free(self), PyMem_Free(memory), NULL;
    self->groups = (Group *)memory;
    self->witnesses = (Witness *)(self->groups + count);
    self->loads = (Load *)(self->witnesses + length);
    self->owners = (int *)(self->loads + count);
    self->code = self->owners + length;
    self->groups[self->counts.groups++] = (Group){0};
    self->seen = seen, self->may_anchor = may_anchor, self->filled = 1, self->room = length;
    for (const int *at = code + 1; at < code + length; at += 2 + at[1])
        for (int k = 2; k < 2 + at[1]; k++)
            if (at[k] >= 0) self->registers[at[k]].uses++;
    return self;
}

static void append(Recording *self, const int *instruction) {
    memcpy(self->code + self->length, instruction, (2 + instruction[1]) * sizeof(int));
    self->length += 2 + instruction[1];
}

static void anchor(Recording *self, const int *code, PyObject *object) {
    if (!self->may_anchor || !is_steady(self, code, (uintptr_t)object)) return;
    int group = self->counts.groups++;
    self->groups[group] = (Group){object, code};
    self->registers[code[2]].state = LOADED, self->registers[code[2]].group = group;
    append(self, (int[]){ANCHOR, 2, code[2], group});
}

void record(Recording *self, const int *code, PyObject **constants, PyObject **registers) {
    int count = code[1], is_read = code[0] <= CALL, is_settled = 1;
    if (code[0] == DICT && code[2] >= 0 && !self->registers[code[2]].state)
        anchor(self, code, OPERAND(2));
    for (int k = 2; k < 2 + count; k++) is_settled &= code[k] < 0 || self->registers[code[k]].state;
    self->group = code[2] < 0 ? 0 : self->registers[code[2]].group;
    int was_decided = self->is_decided;
    int is_getter = code[0] == ATTRIBUTE || code[0] == METHOD;
    self->is_decided = is_settled && (is_getter || code[0] == LENGTH) && is_only_tested(self, code) &&
                       (is_getter ? witness_getter(self, OPERAND(2), OPERAND(3), registers[self->filled])
                                  : witness_contents(self, OPERAND(2)));
    is_settled = was_decided || self->is_decided ||
                 (is_settled && (count == 1 || code[3] < 0 || code[0] == IS || code[0] == IS_NOT) &&
                  settle(self, code[0], OPERAND(2), count > 1 ? OPERAND(3) : NULL));
    if (is_read) {
        Register *result = &self->registers[self->filled++];
        result->state = is_settled, result->group = self->group;
    }
    if (is_settled) {
        self->skipped += is_read;
        return;
    }
    for (int k = 2; k < 2 + count; k++)
        if (code[k] >= 0 && self->registers[code[k]].state == SETTLED) {
            self->registers[code[k]].state = LOADED;
            self->loads[self->counts.loads++] = (Load){code[k], registers[code[k]]};
        }
    if (is_read && self->skipped) {
        append(self, (int[]){SKIP, 1, (int)self->skipped});
        self->skipped = 0;
    }
    append(self, code);
}

/* Writes the witnesses and loads group by group, each in its order. */
static void write_fast_path(const Recording *self, FastPath *fast_path) {
    FastPath counts = *fast_path = self->counts;
    Group *groups = memcpy(fast_path + 1, self->groups, counts.groups * sizeof(Group));
    Witness *witnesses = (Witness *)(groups + counts.groups);
    Load *loads = (Load *)(witnesses + counts.witnesses);
    for (Py_ssize_t k = 0; k < counts.witnesses; k++) groups[self->owners[k]].witnesses++;
    for (Py_ssize_t k = 0; k < counts.loads; k++)
        groups[self->registers[self->loads[k].number].group].loads++;
    for (Py_ssize_t k = counts.groups - 1; k >= 0; k--) { /* From their numbers to their starts. */
        groups[k].witnesses = counts.witnesses -= groups[k].witnesses;
        groups[k].loads = counts.loads -= groups[k].loads;
    }
    for (Py_ssize_t k = 0; k < fast_path->witnesses; k++)
        witnesses[groups[self->owners[k]].witnesses++] = self->witnesses[k];
    for (Py_ssize_t k = 0; k < fast_path->loads; k++)
        loads[groups[self->registers[self->loads[k].number].group].loads++] = self->loads[k];
    memcpy(loads + fast_path->loads, self->code, self->length * sizeof(int));
}

PyObject *end_recording(Recording *self, int is_whole) {
    Py_ssize_t size = sizeof(FastPath) + self->counts.groups * sizeof(Group) +
                      self->counts.witnesses * sizeof(Witness) + self->counts.loads * sizeof(Load) +
                      self->length * sizeof(int);
    PyObject *fast_path = is_whole ? PyBytes_FromStringAndSize(NULL, size) : NULL;
    if (fast_path) write_fast_path(self, (FastPath *)PyBytes_AS_STRING(fast_path));
    PyMem_Free(self->groups);
    PyMem_Free(self);
    return fast_path;
}

static const int *give_up_on(PyObject *seen, const void *address) {
    PyObject *key = PyLong_FromVoidPtr((void *)address);
    if (!key || PyDict_SetItem(seen, key, Py_None) < 0) PyErr_Clear();
    Py_XDECREF(key);
    return NULL;
}

const int *enter_group(PyObject *bytes, PyObject *seen, int number, PyObject *anchor,
                       PyObject **registers) {
    const FastPath *fast_path = (const FastPath *)PyBytes_AS_STRING(bytes);
    const Group *groups = (const Group *)(fast_path + 1), end = groups[number];
    const Group start = number ? groups[number - 1] : (Group){0};
    const Witness *witnesses = (const Witness *)(groups + fast_path->groups);
    const Load *loads = (const Load *)(witnesses + fast_path->witnesses);
    if (anchor != end.anchor) return give_up_on(seen, end.finder);
    for (Py_ssize_t k = start.witnesses; k < end.witnesses; k++)
        if (word_at(witnesses[k].address) != witnesses[k].word)
            return give_up_on(seen, witnesses[k].address);
    for (Py_ssize_t k = start.loads; k < end.loads; k++)
        registers[loads[k].number] = Py_NewRef(loads[k].object);
    return (const int *)(loads + fast_path->loads);
}
