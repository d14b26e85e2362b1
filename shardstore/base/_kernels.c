/* Reading and gathering over plain buffers, without the interpreter lock. _kernels.pyi describes each function.
 *
 * Nothing here trusts its arguments: a plan comes from a store's index, and chunks come from its files.
 */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <blosc.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

typedef int64_t i64;
typedef uint8_t u8;

/* CRC32C, by the processor's instruction where it has one. */

static uint32_t crc_table[256];

static uint32_t crc_by_table(uint32_t crc, const u8 *data, size_t size) {
    while (size--) crc = crc_table[(crc ^ *data++) & 255] ^ (crc >> 8);
    return crc;
}

static uint32_t (*crc_extend)(uint32_t, const u8 *, size_t) = crc_by_table;

#if defined(__x86_64__)
#include <nmmintrin.h>
#define CRC_TARGET __attribute__((target("sse4.2")))
#define CRC_WORD(crc, word) ((uint32_t)_mm_crc32_u64(crc, word))
#define HAS_CRC() __builtin_cpu_supports("sse4.2")
#elif defined(__aarch64__) && defined(__linux__) && !defined(__clang__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define CRC_TARGET __attribute__((target("+crc")))
#define CRC_WORD(crc, word) __crc32cd(crc, word)
#define HAS_CRC() (getauxval(AT_HWCAP) & HWCAP_CRC32)
#endif

#ifdef CRC_WORD
/* The instruction takes three cycles, and a new one can start in each. So three lanes are summed side by side. */
#define LANE 1024
static uint32_t past_lane[4][256]; /* a sum after LANE more zeros, by each of its bytes */

static uint32_t skip_lane(uint32_t crc) {
    return past_lane[0][crc & 255] ^ past_lane[1][crc >> 8 & 255] ^ past_lane[2][crc >> 16 & 255] ^ past_lane[3][crc >> 24];
}

static inline uint64_t word_at(const u8 *data) {
    uint64_t word;
    memcpy(&word, data, 8);
    return word;
}

CRC_TARGET static uint32_t crc_by_instruction(uint32_t crc, const u8 *data, size_t size) {
    for (; size >= 3 * LANE; data += 3 * LANE, size -= 3 * LANE) {
        uint32_t second = 0, third = 0;
        for (size_t at = 0; at < LANE; at += 8) {
            crc = CRC_WORD(crc, word_at(data + at));
            second = CRC_WORD(second, word_at(data + LANE + at));
            third = CRC_WORD(third, word_at(data + 2 * LANE + at));
        }
        crc = skip_lane(skip_lane(crc) ^ second) ^ third;
    }
    for (; size >= 8; data += 8, size -= 8) crc = CRC_WORD(crc, word_at(data));
    return crc_by_table(crc, data, size);
}
#endif

static void prepare_crc(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
        crc_table[byte] = crc;
    }
#ifdef CRC_WORD
    static const u8 zeros[LANE];
    if (!HAS_CRC()) return;
    for (int place = 0; place < 4; place++)
        for (uint32_t byte = 0; byte < 256; byte++)
            past_lane[place][byte] = crc_by_instruction(byte << 8 * place, zeros, LANE);
    crc_extend = crc_by_instruction;
#endif
}

static uint32_t crc32c(const u8 *data, size_t size) { return ~crc_extend(~0u, data, size); }

static uint32_t little_word(const u8 *at) { return at[0] | at[1] << 8 | at[2] << 16 | (uint32_t)at[3] << 24; }

static int within(i64 start, i64 count, i64 size) {
    return start >= 0 && count >= 0 && start <= size && count <= size - start;
}

/* Threads last for one call, so a fork or an exit finds none that has to be stopped. */

#define MAX_THREADS 64

typedef struct {
    void (*work)(void *task, int seat);
    void *task;
    int number;
    pthread_t thread;
} Seat;

static void *sit(void *argument) {
    Seat *seat = argument;
    seat->work(seat->task, seat->number);
    return NULL;
}

/* Run `work` here and on further threads, as far as the system allows them. */
static void share(void (*work)(void *, int), void *task, i64 threads) {
    Seat seats[MAX_THREADS];
    sigset_t all, before;
    int count = 1;
    if (threads > 1) {
        sigfillset(&all);
        pthread_sigmask(SIG_BLOCK, &all, &before); /* Ctrl-C must reach a thread of Python's */
        for (; count < threads && count < MAX_THREADS; count++) {
            seats[count] = (Seat){.work = work, .task = task, .number = count};
            if (pthread_create(&seats[count].thread, NULL, sit, &seats[count])) break;
        }
        pthread_sigmask(SIG_SETMASK, &before, NULL);
    }
    work(task, 0);
    while (--count) pthread_join(seats[count].thread, NULL);
}

/* The buffers of one call. Holding them keeps their memory in place while the lock is let go. */

typedef struct { u8 *at; i64 size; } Bytes;
typedef struct { const i64 *at; i64 count; } Numbers;
typedef struct { Py_buffer *views; i64 count; } Held;

static int make_room(Held *held, i64 count) {
    *held = (Held){PyMem_Calloc(count + 1, sizeof(Py_buffer)), 0};
    return held->views || PyErr_NoMemory();
}

static int hold(Held *held, PyObject *object, int flags, Bytes *bytes) {
    Py_buffer *view = &held->views[held->count];
    if (PyObject_GetBuffer(object, view, flags)) return 0;
    *bytes = (Bytes){view->buf, view->len};
    return ++held->count;
}

static int check(int condition) {
    if (!condition) PyErr_SetString(PyExc_ValueError, "a kernel's arguments do not fit their buffers");
    return condition;
}

static int hold_numbers(Held *held, PyObject *object, Numbers *numbers) {
    Bytes bytes;
    if (!hold(held, object, PyBUF_SIMPLE, &bytes)) return 0;
    *numbers = (Numbers){(i64 *)bytes.at, bytes.size / 8};
    return check(!bytes.size || (held->views[held->count - 1].itemsize == 8 && (uintptr_t)bytes.at % 8 == 0));
}

static void release(Held *held) {
    while (held->count) PyBuffer_Release(&held->views[--held->count]);
    PyMem_Free(held->views);
}

static PyObject *finish(Held *held) {
    release(held);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* For less than this, winning the lock back would take longer than the work. */
static PyThreadState *unlock_for(i64 bytes) { return bytes >= 64 << 10 ? PyEval_SaveThread() : NULL; }

static void lock_again(PyThreadState *state) {
    if (state) PyEval_RestoreThread(state);
}

/* Running a plan. read/plan.py describes its rows. */

#define READ_AT_ONCE (256 << 10) /* of adjacent chunks: they are still in the cache when they are decoded */

typedef struct { i64 offset, length, crc, skip, decoded, file, begin, count, target, at; } Row;

typedef struct {
    const char *path; /* or else `fetched` has its bytes from `start` on */
    Bytes fetched;
    long long start, size;
    int is_deflated;
} File;

typedef struct {
    const Row *rows;
    File *files;
    Bytes *targets, done, room, stop;
    i64 count, file_count, target_count;
    long long stored_bytes, decoded_bytes; /* of each thread's part of `room` */
    _Atomic i64 next, bytes_read;
} Load;

typedef struct {
    u8 *stored, *decoded;
    i64 file;
    int descriptor;
    z_stream stream;
} Reader;

static int decode_blosc(const Row *row, const u8 *stored, u8 *out) {
    size_t frame = row->length - 4, size;
    if (row->length < BLOSC_MIN_HEADER_LENGTH + 4) return 0;
    if (crc32c(stored, frame) != row->crc || little_word(stored + frame) != row->crc) return 0;
    if (blosc_cbuffer_validate(stored, frame, &size) || size != (size_t)row->decoded) return 0;
    return blosc_decompress_ctx(stored, out, size, 1) == row->decoded;
}

static int decode_deflate(const Row *row, const u8 *stored, u8 *out, z_stream *stream) {
    if (!within(row->skip, 0, row->length) || crc32c(stored, row->length) != row->crc) return 0;
    if ((stream->state ? inflateReset(stream) : inflateInit2(stream, -15)) != Z_OK) return 0;
    stream->next_in = (u8 *)stored + row->skip, stream->avail_in = row->length - row->skip;
    stream->next_out = out, stream->avail_out = row->decoded;
    int status = inflate(stream, Z_SYNC_FLUSH);
    return (status == Z_OK || status == Z_STREAM_END) && !stream->avail_out;
}

static int is_sound(const Load *load, const Row *row) {
    return within(row->file, 1, load->file_count) && within(row->target, 1, load->target_count) &&
           within(row->offset, row->length, load->files[row->file].size) && row->length <= INT32_MAX &&
           within(0, row->decoded, INT32_MAX) && within(row->begin, row->count, row->decoded) &&
           within(row->at, row->count, load->targets[row->target].size);
}

/* Return the row after those that one read serves, and set where that read stops. */
static i64 end_of_request(const Load *load, i64 first, i64 *stop) {
    const Row *head = &load->rows[first], *row = head + 1;
    if (!is_sound(load, head)) return first + 1;
    i64 room = load->stored_bytes < READ_AT_ONCE ? load->stored_bytes : READ_AT_ONCE, decoded = head->decoded;
    for (*stop = head->offset + head->length; row < load->rows + load->count; row++) {
        if (row->file != head->file || !is_sound(load, row) || row->offset < head->offset || row->offset > *stop) break;
        if (row->offset + row->length > *stop) {
            if (row->offset + row->length - head->offset > room || decoded > 4 * READ_AT_ONCE) break;
            *stop = row->offset + row->length, decoded += row->decoded;
        }
    }
    return row - load->rows;
}

static const u8 *fetch(Load *load, Reader *reader, i64 number, i64 start, i64 size) {
    const File *file = &load->files[number];
    if (!file->path) return within(start - file->start, size, file->fetched.size) ? file->fetched.at + (start - file->start) : NULL;
    if (reader->file != number) {
        struct stat facts;
        if (reader->descriptor >= 0) close(reader->descriptor);
        reader->descriptor = open(file->path, O_RDONLY | O_CLOEXEC), reader->file = -1;
        if (reader->descriptor < 0 || fstat(reader->descriptor, &facts) || facts.st_size != file->size) return NULL;
        reader->file = number;
    }
    if (size > load->stored_bytes) return NULL;
    for (i64 done = 0; done < size;) {
        ssize_t count = pread(reader->descriptor, reader->stored + done, size - done, start + done);
        if (count > 0) done += count;
        else if (!count || errno != EINTR) return NULL;
    }
    load->bytes_read += size;
    return reader->stored;
}

static void run_request(Load *load, Reader *reader, const Row *head, const Row *end, i64 stop) {
    const u8 *stored = is_sound(load, head) ? fetch(load, reader, head->file, head->offset, stop - head->offset) : NULL;
    const Row *at_hand = NULL; /* whose chunk is in `decoded` */
    for (const Row *row = head; stored && row < end; row++) {
        const u8 *chunk = stored + (row->offset - head->offset);
        u8 *place = load->targets[row->target].at + row->at;
        int is_whole = row->count == row->decoded;
        if (!is_whole && row->decoded > load->decoded_bytes) return;
        if (is_whole || !at_hand || memcmp(at_hand, row, offsetof(Row, file))) {
            u8 *out = is_whole ? place : reader->decoded;
            int is_deflated = load->files[row->file].is_deflated;
            if (!(is_deflated ? decode_deflate(row, chunk, out, &reader->stream) : decode_blosc(row, chunk, out))) return;
            if (!is_whole) at_hand = row;
        }
        if (!is_whole) memcpy(place, reader->decoded + row->begin, row->count);
        load->done.at[row - load->rows] = 1;
    }
}

static void run_load(void *task, int seat) {
    Load *load = task;
    u8 *room = load->room.at + seat * (load->stored_bytes + load->decoded_bytes);
    Reader reader = {.stored = room, .decoded = room + load->stored_bytes, .file = -1, .descriptor = -1};
    for (i64 first; (first = load->next) < load->count && !*(volatile u8 *)load->stop.at;) {
        i64 stop = 0, last = end_of_request(load, first, &stop);
        if (atomic_compare_exchange_strong(&load->next, &first, last))
            run_request(load, &reader, load->rows + first, load->rows + last, stop);
    }
    if (reader.descriptor >= 0) close(reader.descriptor);
    if (reader.stream.state) inflateEnd(&reader.stream);
}

static int hold_file(Held *held, PyObject *facts, File *file) {
    PyObject *source;
    if (!check(PyTuple_Check(facts))) return 0;
    if (!PyArg_ParseTuple(facts, "OLLp", &source, &file->start, &file->size, &file->is_deflated)) return 0;
    if (PyBytes_Check(source)) return !!(file->path = PyBytes_AsString(source));
    return check(file->start >= 0) && hold(held, source, PyBUF_SIMPLE, &file->fetched);
}

static PyObject *read_rows(PyObject *module, PyObject *arguments) {
    PyObject *rows, *files, *targets, *done, *room, *stop;
    Load load = {0};
    Numbers cells;
    Held held;
    if (!PyArg_ParseTuple(arguments, "OO!O!OOLLO", &rows, &PyTuple_Type, &files, &PyTuple_Type, &targets, &done, &room,
                          &load.stored_bytes, &load.decoded_bytes, &stop))
        return NULL;
    load.file_count = PyTuple_Size(files), load.target_count = PyTuple_Size(targets);
    if (!make_room(&held, 4 + load.file_count + load.target_count)) return NULL;
    load.files = PyMem_Calloc(load.file_count + 1, sizeof(File));
    load.targets = PyMem_Calloc(load.target_count + 1, sizeof(Bytes));
    int ok = ((load.files && load.targets) || PyErr_NoMemory()) && hold_numbers(&held, rows, &cells) &&
             hold(&held, done, PyBUF_WRITABLE, &load.done) && hold(&held, room, PyBUF_WRITABLE, &load.room) &&
             hold(&held, stop, PyBUF_SIMPLE, &load.stop) &&
             check(cells.count == load.done.size * (i64)(sizeof(Row) / 8) && load.stop.size && load.stored_bytes > 0 &&
                   within(load.stored_bytes, load.decoded_bytes, load.room.size));
    for (i64 number = 0; ok && number < load.file_count; number++)
        ok = hold_file(&held, PyTuple_GetItem(files, number), &load.files[number]);
    for (i64 number = 0; ok && number < load.target_count; number++)
        ok = hold(&held, PyTuple_GetItem(targets, number), PyBUF_WRITABLE, &load.targets[number]);
    if (ok) {
        load.rows = (const Row *)cells.at, load.count = load.done.size;
        Py_BEGIN_ALLOW_THREADS
        share(run_load, &load, load.room.size / (load.stored_bytes + load.decoded_bytes));
        Py_END_ALLOW_THREADS
    }
    PyMem_Free(load.files), PyMem_Free(load.targets);
    release(&held);
    return ok ? PyLong_FromLongLong(load.bytes_read) : NULL;
}

/* Gathering. */

#define LOOK_AHEAD 64

/* A copy of `width` bytes as two of `piece`, which may overlap. A constant size needs no call. */
#define TAKE_BY(piece)                                                                                  \
    for (i64 number = 0; number < count; number++, out += width) {                                      \
        if ((uint64_t)rows[number] >= height) return 0;                                                 \
        const u8 *from = source.at + rows[number] * width;                                              \
        if (is_far && number + LOOK_AHEAD < count) {                                                    \
            uintptr_t later = (uintptr_t)source.at + (uintptr_t)rows[number + LOOK_AHEAD] * width;      \
            __builtin_prefetch((void *)later), __builtin_prefetch((void *)(later + (width < 64 ? width : 64) - 1)); \
        }                                                                                               \
        memcpy(out, from, piece);                                                                       \
        if (width > (piece)) memcpy(out + width - (piece), from + width - (piece), piece);              \
    }

static int take(Bytes source, i64 width, const i64 *rows, i64 count, u8 *out) {
    uint64_t height = source.size / width;
    int is_far = source.size > 1 << 20; /* from the cache */
    if (width > 64) TAKE_BY(width)
    else if (width > 32) TAKE_BY(32)
    else if (width >= 16) TAKE_BY(16)
    else if (width >= 8) TAKE_BY(8)
    else if (width >= 4) TAKE_BY(4)
    else if (width >= 2) TAKE_BY(2)
    else TAKE_BY(1)
    return 1;
}

typedef struct { Bytes source, out; Numbers starts, sizes; i64 width; } Copy;

static int run_copy(const Copy *copy) {
    i64 count = copy->starts.count, done = 0;
    if (copy->width)
        return copy->width > 0 && copy->out.size % copy->width == 0 && copy->out.size / copy->width == count &&
               take(copy->source, copy->width, copy->starts.at, count, copy->out.at);
    for (i64 number = 0; number < count && number < copy->sizes.count; number++) {
        i64 start = copy->starts.at[number], size = copy->sizes.at[number];
        if (!within(start, size, copy->source.size) || size > copy->out.size - done) return 0;
        if (number + 2 < count) __builtin_prefetch((void *)((uintptr_t)copy->source.at + copy->starts.at[number + 2]));
        if (size) memcpy(copy->out.at + done, copy->source.at + start, size);
        done += size;
    }
    return done == copy->out.size;
}

static int hold_copy(Held *held, PyObject *facts, Copy *copy) {
    PyObject *source, *starts, *sizes, *out;
    if (!check(PyTuple_Check(facts)) || !PyArg_ParseTuple(facts, "OOOO", &source, &starts, &sizes, &out)) return 0;
    if (PyLong_Check(sizes)) copy->width = PyLong_AsLongLong(sizes);
    else hold_numbers(held, sizes, &copy->sizes);
    return !PyErr_Occurred() && hold(held, source, PyBUF_SIMPLE, &copy->source) &&
           hold_numbers(held, starts, &copy->starts) && hold(held, out, PyBUF_WRITABLE, &copy->out);
}

static PyObject *gather(PyObject *module, PyObject *list) {
    i64 count = PyList_Size(list), bytes = 0;
    Held held;
    if (count < 0 || !make_room(&held, 4 * count)) return NULL;
    Copy *copies = PyMem_Calloc(count + 1, sizeof(Copy));
    int ok = copies || PyErr_NoMemory();
    for (i64 number = 0; ok && number < count; bytes += copies[number++].out.size)
        ok = hold_copy(&held, PyList_GetItem(list, number), &copies[number]);
    if (ok) {
        PyThreadState *state = unlock_for(bytes);
        for (i64 number = 0; ok && number < count; number++) ok = run_copy(&copies[number]);
        lock_again(state);
        check(ok);
    }
    PyMem_Free(copies);
    return finish(&held);
}

/* The riffle's two passes. plan/riffle.py describes them. */

static int all_below(Numbers numbers, i64 limit) {
    for (i64 at = 0; at < numbers.count; at++)
        if (!within(numbers.at[at], 1, limit)) return 0;
    return 1;
}

typedef struct { Bytes rows, room; Numbers order, cuts; long long width; _Atomic i64 next; } Piles;

static void run_piles(void *task, int seat) {
    Piles *piles = task;
    i64 size = piles->order.count * piles->width;
    Bytes hand = {piles->room.at + seat * size, size};
    for (i64 number; (number = piles->next++) < piles->cuts.count;) {
        u8 *pile = piles->rows.at + number * size;
        i64 cut = piles->cuts.at[number] * piles->width;
        memcpy(hand.at, pile + cut, size - cut);
        memcpy(hand.at + size - cut, pile, cut);
        take(hand, piles->width, piles->order.at, piles->order.count, pile);
    }
}

static PyObject *shuffle_piles(PyObject *module, PyObject *arguments) {
    PyObject *rows, *order, *cuts, *room;
    Piles piles = {0};
    Held held;
    if (!PyArg_ParseTuple(arguments, "OLOOO", &rows, &piles.width, &order, &cuts, &room) || !make_room(&held, 4)) return NULL;
    if (hold(&held, rows, PyBUF_WRITABLE, &piles.rows) && hold(&held, room, PyBUF_WRITABLE, &piles.room) &&
        hold_numbers(&held, order, &piles.order) && hold_numbers(&held, cuts, &piles.cuts)) {
        i64 height = piles.order.count;
        if (check(piles.width > 0 && height && piles.room.size / piles.width >= height && all_below(piles.order, height) &&
                  piles.rows.size / piles.width / height >= piles.cuts.count && all_below(piles.cuts, height))) {
            Py_BEGIN_ALLOW_THREADS
            share(run_piles, &piles, piles.room.size / piles.width / height);
            Py_END_ALLOW_THREADS
        }
    }
    return finish(&held);
}

#define PILES 256

static PyObject *deal(PyObject *module, PyObject *arguments) {
    PyObject *objects[6];
    Numbers orders, picks, masks, depths, cuts, places;
    Bytes out;
    Held held;
    if (!PyArg_ParseTuple(arguments, "OOOOOO", objects, objects + 1, objects + 2, objects + 3, objects + 4, objects + 5) ||
        !make_room(&held, 7))
        return NULL;
    if (hold_numbers(&held, objects[0], &orders) && hold_numbers(&held, objects[1], &picks) &&
        hold_numbers(&held, objects[2], &masks) && hold_numbers(&held, objects[3], &depths) &&
        hold_numbers(&held, objects[4], &cuts) && hold_numbers(&held, objects[5], &places) &&
        hold(&held, objects[5], PyBUF_WRITABLE, &out) &&
        check(masks.count == picks.count && depths.count == picks.count && places.count / PILES >= picks.count &&
              cuts.count == PILES && all_below(orders, PILES) && all_below(picks, orders.count / PILES) &&
              all_below(masks, PILES) && all_below(depths, picks.count) && all_below(cuts, picks.count))) {
        i64 height = picks.count, *place = (i64 *)out.at;
        Py_BEGIN_ALLOW_THREADS
        for (i64 round = 0; round < height; round++) {
            const i64 *order = orders.at + picks.at[round] * PILES, mask = masks.at[round], top = depths.at[round];
            for (int turn = 0; turn < PILES; turn++) {
                i64 pile = order[turn] ^ mask, depth = top + cuts.at[pile];
                *place++ = pile * height + (depth >= height ? depth - height : depth);
            }
        }
        Py_END_ALLOW_THREADS
    }
    return finish(&held);
}

/* Joining along the last axis. */

#define SHIFT_AS(type)                                  \
    for (i64 at = 0; at < size; at += sizeof(type)) {   \
        type item;                                      \
        memcpy(&item, from + at, sizeof(type));         \
        item += (type)shift;                            \
        memcpy(to + at, &item, sizeof(type));           \
    }

static int run_join(Bytes source, i64 itemsize, i64 rows, Numbers lengths, Numbers shifts, Bytes out) {
    const u8 *from = source.at;
    i64 row_size = out.size / rows, done = 0;
    for (i64 number = 0; number < lengths.count; number++) {
        i64 size;
        if (__builtin_mul_overflow(lengths.at[number], itemsize, &size) || !within(done, size, row_size)) return 0;
        for (i64 row = 0; row < rows && size; row++, from += size) {
            u8 *to = out.at + row * row_size + done;
            i64 shift = shifts.count ? shifts.at[(shifts.count > lengths.count) * row * lengths.count + number] : 0;
            if (!shift) memcpy(to, from, size);
            else if (itemsize == 8) SHIFT_AS(uint64_t)
            else SHIFT_AS(uint32_t)
        }
        done += size;
    }
    return done * rows == out.size;
}

static PyObject *side_by_side(PyObject *module, PyObject *arguments) {
    PyObject *objects[4];
    long long itemsize, rows;
    Numbers lengths, shifts;
    Bytes source, out;
    Held held;
    if (!PyArg_ParseTuple(arguments, "OLLOOO", objects, &itemsize, &rows, objects + 1, objects + 2, objects + 3) ||
        !make_room(&held, 4))
        return NULL;
    if (hold(&held, objects[0], PyBUF_SIMPLE, &source) && hold_numbers(&held, objects[1], &lengths) &&
        hold_numbers(&held, objects[2], &shifts) && hold(&held, objects[3], PyBUF_WRITABLE, &out) &&
        check(itemsize > 0 && rows > 0 && source.size == out.size &&
              (!shifts.count || ((itemsize == 4 || itemsize == 8) &&
                                 (shifts.count == lengths.count || shifts.count / rows == lengths.count))))) {
        PyThreadState *state = unlock_for(out.size);
        int ok = run_join(source, itemsize, rows, lengths, shifts, out);
        lock_again(state);
        check(ok);
    }
    return finish(&held);
}

static PyMethodDef functions[] = {
    {"read_rows", read_rows, METH_VARARGS, NULL},
    {"gather", gather, METH_O, NULL},
    {"shuffle_piles", shuffle_piles, METH_VARARGS, NULL},
    {"deal", deal, METH_VARARGS, NULL},
    {"side_by_side", side_by_side, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__kernels(void) {
    prepare_crc();
    return PyModule_Create(&definition);
}
