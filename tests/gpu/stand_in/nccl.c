/* NCCL. The ranks of a communicator share a file in memory, and move real data through it.
 *
 * It hangs where NCCL does: connecting has no time limit, different collectives never match, a dead peer is noticed
 * only on another host, and a communicator is not freed before the graphs that captured it.
 */
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include "queue.h"

#define MAX_RANKS 16
#define PIECE (1 << 18) /* data moves in pieces of this many bytes */

typedef struct {
  atomic_long sent, received;
  char data[PIECE];
} Mailbox;

/* What one rank shows to the others. */
typedef struct {
  atomic_long barriers; /* how many it has come to */
  atomic_long call;     /* which collective it is in */
  pid_t pid;
  int gpu, color, key;
  char host[64];
  char data[PIECE];
  Mailbox to[MAX_RANKS];
} Member;

struct ncclComm {
  Member *members;
  int rank, size, device, splits;
  atomic_int is_aborted, error, graphs;
  ncclUniqueId id;
};

static const char *last_error = "";

const char *ncclGetLastError(ncclComm_t comm) { return last_error; }

/* Waiting for peers. */

static int on_same_host(const Member *one, const Member *other) { return !strcmp(one->host, other->host); }

/* Waits a moment for a peer. Returns 0 once the communicator has been aborted. */
static int wait_on(ncclComm_t comm, int peer) {
  const Member *other = &comm->members[peer];
  if (other->barriers && !on_same_host(other, &comm->members[comm->rank]) && kill(other->pid, 0))
    comm->error = ncclRemoteError;
  pause_briefly();
  return !comm->is_aborted;
}

/* Waits until all ranks are here, and in the same `call` unless that is 0. Returns 0 after an abort. */
static int barrier(ncclComm_t comm, long call) {
  Member *self = &comm->members[comm->rank];
  if (call) self->call = call;
  long number = ++self->barriers;
  for (int peer = 0; peer < comm->size; peer++)
    while (comm->members[peer].barriers < number || (call && comm->members[peer].call != call))
      if (!wait_on(comm, peer)) return 0;
  return 1;
}

/* Communicators. */

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  unsigned long number;
  if (getrandom(&number, sizeof number, 0) < 0) return ncclSystemError;
  *id = (ncclUniqueId){0};
  sprintf(id->internal, "/stand-in-nccl-%lx", number);
  return ncclSuccess;
}

static int has_duplicate_gpu(ncclComm_t comm) {
  for (int i = 0; i < comm->size; i++)
    for (int j = 0; j < i; j++)
      if (comm->members[i].gpu == comm->members[j].gpu && on_same_host(&comm->members[i], &comm->members[j])) return 1;
  return 0;
}

ncclResult_t ncclCommInitRank(ncclComm_t *made, int size, ncclUniqueId id, int rank) {
  int file = shm_open(id.internal, O_RDWR | O_CREAT, 0600);
  if (size > MAX_RANKS || ftruncate(file, size * sizeof(Member))) return ncclSystemError;
  ncclComm_t comm = *made = malloc(sizeof *comm);
  Member *members = mmap(NULL, size * sizeof(Member), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  *comm = (struct ncclComm){members, rank, size, current_device(), .id = id};
  members[rank].pid = getpid();
  members[rank].gpu = current_physical_gpu();
  gethostname(members[rank].host, sizeof members[rank].host - 1);
  if (getenv("NCCL_HOSTID")) snprintf(members[rank].host, sizeof members[rank].host, "%s", getenv("NCCL_HOSTID"));
  barrier(comm, 0);
  shm_unlink(id.internal);
  if (!has_duplicate_gpu(comm)) return ncclSuccess;
  last_error = "Duplicate GPU detected";
  return ncclInvalidUsage;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
  return ncclCommInitRank(made, size, id, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *made, ncclConfig_t *config) {
  wait_for(take_ticket());
  comm->members[comm->rank].color = color;
  comm->members[comm->rank].key = key;
  barrier(comm, 0);
  int size = 0, rank = 0;
  for (int peer = 0; peer < comm->size; peer++) {
    const Member *other = &comm->members[peer];
    if (other->color != color) continue;
    size++;
    if (other->key < key || (other->key == key && peer < comm->rank)) rank++;
  }
  barrier(comm, 0);
  ncclUniqueId id;
  snprintf(id.internal, sizeof id.internal, "%.100s.%d.%d", comm->id.internal, comm->splits++, color);
  *made = NULL;
  return color == NCCL_SPLIT_NOCOLOR ? ncclSuccess : ncclCommInitRank(made, size, id, rank);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  long ticket = take_ticket();
  while (comm && (comm->graphs || !(is_done(ticket) || comm->is_aborted))) pause_briefly();
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommFinalize(comm); }

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm) comm->is_aborted = 1;
  return ncclCommFinalize(comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
  *error = comm ? comm->error : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int *size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int *device) {
  *device = comm->device;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart(void) { return ncclSuccess; }
ncclResult_t ncclGroupEnd(void) { return ncclSuccess; }

/* Arithmetic. Half-precision values are not reduced rightly. */

static size_t width(ncclDataType_t type) {
  if (type == ncclFloat64 || type == ncclInt64 || type == ncclUint64) return 8;
  if (type == ncclFloat32 || type == ncclInt32 || type == ncclUint32) return 4;
  return type == ncclFloat16 || type == ncclBfloat16 ? 2 : 1;
}

#define REDUCE_AS(Type)                                      \
  for (size_t i = 0; i < size / sizeof(Type); i++) {         \
    Type *total = (Type *)to + i, value = ((Type *)from)[i]; \
    if (work->reduction == ncclMax)                          \
      *total = value > *total ? value : *total;              \
    else if (work->reduction == ncclMin)                     \
      *total = value < *total ? value : *total;              \
    else                                                     \
      *total += value;                                       \
  }

static void reduce_into(char *to, const char *from, size_t size, const Work *work) {
  if (work->type == ncclFloat32) {
    REDUCE_AS(float)
  } else if (work->type == ncclFloat64) {
    REDUCE_AS(double)
  } else if (width(work->type) == 8) {
    REDUCE_AS(int64_t)
  } else if (width(work->type) == 4) {
    REDUCE_AS(int32_t)
  } else {
    REDUCE_AS(int8_t)
  }
}

/* Collectives, as the queue's thread runs them. */

typedef void Take(const Work *work, size_t offset, size_t size);

static size_t piece_at(const Work *work, size_t offset) {
  return work->size - offset < PIECE ? work->size - offset : PIECE;
}

/* Piece by piece: every rank shows its part of `from`, and then uses what all have shown. Either may be NULL. */
static void exchange(const Work *work, const char *from, Take *take, long kind) {
  ncclComm_t comm = work->comm;
  for (size_t offset = 0; offset == 0 || offset < work->size; offset += PIECE) {
    size_t size = piece_at(work, offset);
    if (from) memcpy(comm->members[comm->rank].data, from + offset, size);
    if (!barrier(comm, work->size << 8 | kind)) return;
    if (take) take(work, offset, size);
    if (!barrier(comm, 0)) return;
  }
}

static void take_total(const Work *work, size_t offset, size_t size) {
  memcpy(work->to + offset, work->comm->members[0].data, size);
  for (int peer = 1; peer < work->comm->size; peer++)
    reduce_into(work->to + offset, work->comm->members[peer].data, size, work);
}

static void take_roots(const Work *work, size_t offset, size_t size) {
  memcpy(work->to + offset, work->comm->members[work->argument].data, size);
}

static void take_all(const Work *work, size_t offset, size_t size) {
  for (int peer = 0; peer < work->comm->size; peer++)
    memcpy(work->to + peer * work->size + offset, work->comm->members[peer].data, size);
}

static int is_root(const Work *work) { return work->argument == work->comm->rank; }

static void run_all_reduce(const Work *work) { exchange(work, work->from, take_total, 1); }
static void run_reduce(const Work *work) { exchange(work, work->from, is_root(work) ? take_total : NULL, 2); }
static void run_broadcast(const Work *work) { exchange(work, is_root(work) ? work->from : NULL, take_roots, 3); }
static void run_all_gather(const Work *work) { exchange(work, work->from, take_all, 4); }

static void run_reduce_scatter(const Work *work) {
  for (int owner = 0; owner < work->comm->size; owner++)
    exchange(work, work->from + owner * work->size, owner == work->comm->rank ? take_total : NULL, 5);
}

/* A mailbox holds one piece. So a ring of sends works up to that size, and a larger one hangs. */
static void run_send(const Work *work) {
  Mailbox *box = &work->comm->members[work->comm->rank].to[work->argument];
  for (size_t offset = 0; offset < work->size; offset += PIECE) {
    while (box->sent > box->received)
      if (!wait_on(work->comm, work->argument)) return;
    memcpy(box->data, work->from + offset, piece_at(work, offset));
    box->sent++;
  }
}

static void run_receive(const Work *work) {
  Mailbox *box = &work->comm->members[work->argument].to[work->comm->rank];
  for (size_t offset = 0; offset < work->size; offset += PIECE) {
    while (box->sent == box->received)
      if (!wait_on(work->comm, work->argument)) return;
    memcpy(work->to + offset, box->data, piece_at(work, offset));
    box->received++;
  }
}

/* The calls. Each returns once its work is in the queue. */

static ncclResult_t launch(void (*run)(const Work *), const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, int root_or_peer, ncclComm_t comm) {
  return enqueue((Work){run, to, from, count * width(type), root_or_peer, comm, type, reduction,
                        .captures = &comm->graphs});
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                           ncclComm_t comm, cudaStream_t stream) {
  return launch(run_all_reduce, from, to, count, type, reduction, 0, comm);
}

ncclResult_t ncclReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t reduction, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return launch(run_reduce, from, to, count, type, reduction, root, comm);
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return launch(run_broadcast, from, to, count, type, ncclSum, root, comm);
}

ncclResult_t ncclBcast(void *data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return launch(run_all_gather, from, to, count, type, ncclSum, 0, comm);
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                               ncclComm_t comm, cudaStream_t stream) {
  return launch(run_reduce_scatter, from, to, count, type, reduction, 0, comm);
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return launch(run_send, from, NULL, count, type, ncclSum, peer, comm);
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return launch(run_receive, NULL, to, count, type, ncclSum, peer, comm);
}

ncclResult_t ncclAlltoAll(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  size_t part = count * width(type);
  for (int peer = 0; peer < comm->size; peer++) ncclSend(from + peer * part, count, type, peer, comm, stream);
  for (int peer = 0; peer < comm->size; peer++) ncclRecv(to + peer * part, count, type, peer, comm, stream);
  return ncclSuccess;
}
