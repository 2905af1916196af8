// Our kernels as custom operators of ONNX Runtime.
//
// Its wheel has no headers. Its C interface is a table of functions that only ever grows at the end, so the few that
// we call are named here by their places in it.
#include "attention.h"
#include "product.h"

enum { API_VERSION = 17, FLOAT = 1, INT64 = 7, BOOL = 9, OPTIONAL = 1, FAIL = 1, MOST_AXES = 8 };
enum {
    CREATE_STATUS = 0, CREATE_DOMAIN = 26, ADD_TO_DOMAIN = 27, ADD_DOMAIN = 28, TENSOR_DATA = 51, AXIS_COUNT = 61,
    AXES = 62, TYPE_AND_SHAPE = 65, INT64_ATTRIBUTE = 86, INPUT_COUNT = 88, INPUT = 90, OUTPUT = 91,
    RELEASE_TYPE_AND_SHAPE = 99, PARALLEL_FOR = 274,
};
static void *const *api;

// They all take pointers and sizes, and give a status that is null unless they have failed.
#define CALL(place, types, ...) ((void *(*)types)api[place])(__VA_ARGS__)

typedef struct {
    void *data;  // null if it is not given
    int64_t shape[MOST_AXES], size;
    size_t axes;
} Tensor;

static Tensor input(void *context, size_t index) {
    Tensor tensor = {.size = 1};
    void *value = NULL, *info;
    size_t count;
    CALL(INPUT_COUNT, (void *, size_t *), context, &count);
    if (index < count) CALL(INPUT, (void *, size_t, void **), context, index, &value);
    if (!value) return tensor;
    CALL(TENSOR_DATA, (void *, void **), value, &tensor.data);
    CALL(TYPE_AND_SHAPE, (void *, void **), value, &info);
    CALL(AXIS_COUNT, (void *, size_t *), info, &tensor.axes);
    CALL(AXES, (void *, int64_t *, size_t), info, tensor.shape, MOST_AXES);
    ((void (*)(void *))api[RELEASE_TYPE_AND_SHAPE])(info);
    tensor.axes = least(tensor.axes, MOST_AXES - 1);
    for (size_t axis = 0; axis < tensor.axes; axis++) tensor.size *= tensor.shape[axis];
    return tensor;
}

// Null if it cannot be had.
static float *output(void *context, size_t index, const Tensor *like) {
    void *value = NULL, *data = NULL;
    CALL(OUTPUT, (void *, size_t, const int64_t *, size_t, void **), context, index, like->shape, like->axes, &value);
    if (value) CALL(TENSOR_DATA, (void *, void **), value, &data);
    return data;
}

static void in_parallel(void *context, Work *work, void *job, size_t tasks) {
    CALL(PARALLEL_FOR, (void *, Work *, size_t, size_t, void *), context, work, tasks, 0, job);
}

static void *failure(const char *reason) { return CALL(CREATE_STATUS, (int, const char *), FAIL, reason); }
static const char NO_MEMORY[] = "dflash-trt's kernel can't allocate memory", MISFIT[] = "its inputs do not fit together";

// x [..., inputs] -> [..., outputs]. For a stack of experts, x [N, k or 1, inputs] and chosen [N, k] -> [N, k, outputs].
static void *run_product(void *settings, void *context) {
    const Matrix *matrix = settings;
    const Tensor x = input(context, 0), chosen = input(context, 1);
    const int64_t rows = x.size / matrix->inputs, pairs = chosen.data ? chosen.size : rows;
    if (!x.axes || x.shape[x.axes - 1] != matrix->inputs || !rows || pairs % rows) return failure(MISFIT);
    for (int64_t pair = 0; chosen.data && pair < pairs; pair++) {
        if (((uint64_t *)chosen.data)[pair] >= (uint64_t)matrix->experts) return failure(MISFIT);
    }
    Tensor shape = chosen.data ? chosen : x;
    shape.axes += chosen.data != NULL;
    shape.shape[shape.axes - 1] = matrix->outputs;
    float *result = output(context, 0, &shape);
    const Threads threads = {in_parallel, context};
    return result && product(matrix, x.data, rows, chosen.data, pairs, result, threads) ? NULL : failure(NO_MEMORY);
}

// As `AttentionSettings` in library.py.
typedef struct {
    float epsilon, scale;
} AttentionSettings;

// The order of `ATTENTION_INPUTS` there.
enum { KEY_CACHE, VALUE_CACHE, KEY, VALUE, COS, SIN, FIRST_ROW, KEY_NORM, QUERY, QUERY_COS, QUERY_SIN, MASK, QUERY_NORM,
       SINKS, ATTENTION_INPUTS };

static int are_rows(const Tensor *heads, const Tensor *cos, const Tensor *sin, const Tensor *norm, const Attention *job) {
    const int64_t angles = job->slots * heads->shape[1] * job->half;
    return heads->axes == 4 && heads->shape[0] == job->slots && heads->shape[3] == job->size && cos->size == angles &&
           sin->size == angles && (!norm->data || norm->size == job->size);
}

// A bundle's graph could say anything, and no shape may lead the kernel outside its tensors.
static int fit_together(const Tensor *in, const Attention *job) {
    const int64_t kv_heads = job->keys.count, heads = job->queries.count;
    const int can_write = in[KEY_CACHE].axes == 4 && kv_heads > 0 && in[KEY_CACHE].shape[1] == kv_heads &&
                          in[VALUE_CACHE].size == in[KEY_CACHE].size && in[VALUE].size == in[KEY].size &&
                          in[FIRST_ROW].size == job->slots && 2 * job->half <= job->size && job->size <= 1024 &&
                          are_rows(&in[KEY], &in[COS], &in[SIN], &in[KEY_NORM], job);
    return can_write && (!in[QUERY].data ||
                         (are_rows(&in[QUERY], &in[QUERY_COS], &in[QUERY_SIN], &in[QUERY_NORM], job) &&
                          heads % kv_heads == 0 && in[MASK].size == job->slots * job->queries.rows * job->span &&
                          job->span <= job->cache_rows && (!in[SINKS].data || in[SINKS].size == heads)));
}

static void *run_attention(void *given, void *context) {
    const AttentionSettings *settings = given;
    Tensor in[ATTENTION_INPUTS];
    for (int index = 0; index < ATTENTION_INPUTS; index++) in[index] = input(context, index);
    const int64_t *cache = in[KEY_CACHE].shape, *key = in[KEY].shape, *query = in[QUERY].shape;
    Attention job = {
        .keys = {in[KEY].data, in[COS].data, in[SIN].data, in[KEY_NORM].data, key[1], key[2]},
        .queries = {in[QUERY].data, in[QUERY_COS].data, in[QUERY_SIN].data, in[QUERY_NORM].data, query[1], query[2]},
        .values = in[VALUE].data, .sinks = in[SINKS].data, .first_row = in[FIRST_ROW].data, .mask = in[MASK].data,
        .slots = cache[0], .cache_rows = cache[2], .size = cache[3], .span = in[MASK].shape[3], .half = in[COS].shape[2],
        .epsilon = settings->epsilon, .scale = settings->scale,
    };
    if (!fit_together(in, &job)) return failure(MISFIT);
    job.key_cache = output(context, 0, &in[KEY_CACHE]), job.value_cache = output(context, 1, &in[VALUE_CACHE]);
    if (job.key_cache != in[KEY_CACHE].data || job.value_cache != in[VALUE_CACHE].data) {
        return failure("a cache's input and output must be bound to one address");
    }
    if (in[QUERY].data && !(job.result = output(context, 2, &in[QUERY]))) return failure(NO_MEMORY);
    return attention(&job, (Threads){in_parallel, context}) ? NULL : failure(NO_MEMORY);
}

// ONNX Runtime's OrtCustomOp, as of API_VERSION, and then what our functions answer from.
typedef struct Operator {
    uint32_t version;
    void *create_old, *name_of, *provider, *input_type, *input_count, *output_type, *output_count, *run_old, *destroy;
    void *input_kind, *output_kind, *input_memory, *variadic[4], *create, *run, *infer_shapes, *first_version, *last_version;
    void *of_later_versions[16];
    const char *name;
    size_t inputs, required_inputs, outputs, required_outputs;
    int types[ATTENTION_INPUTS];  // of the inputs, where 0 is FLOAT
} Operator;

static const char *name_of(const Operator *op) { return op->name; }
static const char *on_the_cpu(const Operator *op) { return NULL; }
static int input_type(const Operator *op, size_t index) { return op->types[index] ? op->types[index] : FLOAT; }
static size_t input_count(const Operator *op) { return op->inputs; }
static int output_type(const Operator *op, size_t index) { return FLOAT; }
static size_t output_count(const Operator *op) { return op->outputs; }
static int input_kind(const Operator *op, size_t index) { return index < op->required_inputs ? 0 : OPTIONAL; }
static int output_kind(const Operator *op, size_t index) { return index < op->required_outputs ? 0 : OPTIONAL; }
static int in_usual_memory(const Operator *op, size_t index) { return 0; }
static int one(const Operator *op) { return 1; }
static void leave_to_python(void *settings) {}

// A node's one attribute is the address of its settings, which Python keeps.
static void *create(const Operator *op, void *unused, void *info, void **settings) {
    return CALL(INT64_ATTRIBUTE, (void *, const char *, int64_t *), info, "settings", (int64_t *)settings);
}

#define ANSWERS \
    .version = API_VERSION, .name_of = name_of, .provider = on_the_cpu, .input_type = input_type, \
    .input_count = input_count, .output_type = output_type, .output_count = output_count, .destroy = leave_to_python, \
    .input_kind = input_kind, .output_kind = output_kind, .input_memory = in_usual_memory, \
    .variadic = {one, one, one, one}, .create = create, .first_version = one, .last_version = one

static Operator operators[] = {
    {ANSWERS, .name = "Product", .run = run_product, .inputs = 2, .required_inputs = 1, .outputs = 1,
     .required_outputs = 1, .types = {[1] = INT64}},
    {ANSWERS, .name = "Attend", .run = run_attention, .inputs = ATTENTION_INPUTS, .required_inputs = KEY_NORM,
     .outputs = 3, .required_outputs = 2, .types = {[FIRST_ROW] = INT64, [MASK] = BOOL}},
};

int panel_outputs(void) { return PANEL; }

void *RegisterCustomOps(void *options, void *const *(**base)(uint32_t)) {
    static void *domain;  // which all sessions share, for as long as the process lives
    api = base[0](API_VERSION);
    if (!domain) {
        CALL(CREATE_DOMAIN, (const char *, void **), "dflash.native", &domain);
        for (size_t index = 0; index < sizeof operators / sizeof *operators; index++) {
            CALL(ADD_TO_DOMAIN, (void *, Operator *), domain, &operators[index]);
        }
    }
    return CALL(ADD_DOMAIN, (void *, void *), options, domain);
}
