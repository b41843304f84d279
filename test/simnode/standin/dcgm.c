// A stand-in for libdcgm.so.4 and the host engine behind it, compiled against
// the binding's own headers. It opens no socket: it reads the node's files.
//
// It has no function that configures, diagnoses or sets a policy, so a client
// that does more than read ends there. It is for one thread.

#include "state.h"

#include "dcgm_agent.h"
#include "dcgm_errors.h"
#include "dcgm_structs.h"

// Few groups, so that a client that leaks them soon runs out.
enum { MAX_GROUPS = 8, MAX_FIELDS = 32, MAX_ENTITIES = MAX_GPUS * (1 + 2 * MAX_MIG), GPU_IS_LOST = 15 };

static struct group {
	int used, count;
	dcgmGroupEntityPair_t entities[MAX_ENTITIES];
	unsigned int health;
	int keeps_history; // of Xids
	char watched[DCGM_FI_MAX_FIELDS];
} groups[MAX_GROUPS];

static struct field_group {
	int count; // 0 if unused
	unsigned short ids[MAX_FIELDS];
	char name[MAX_LINE];
} field_groups[MAX_GROUPS];

static int connected;
static unsigned long long generation; // of the engine, when it was connected to

#define TRY(call) \
	do { \
		dcgmReturn_t result_ = (call); \
		if (result_ != DCGM_ST_OK) \
			return result_; \
	} while (0)

static dcgmReturn_t enter(const char *function, dcgmHandle_t handle) {
	TRY(misbehave("driver", function));
	int valid = connected && handle == 1 && generation == number_or_zero("engine", "generation");
	return valid ? DCGM_ST_OK : DCGM_ST_CONNECTION_NOT_VALID;
}

static long long now(void) {
	struct timespec time;
	clock_gettime(CLOCK_REALTIME, &time);
	return time.tv_sec * 1000000LL + time.tv_nsec / 1000;
}

// Connections

const char *errorString(dcgmReturn_t result) {
	switch (result) {
	case DCGM_ST_CONNECTION_NOT_VALID: return "Host engine connection invalid/disconnected";
	case DCGM_ST_MODULE_NOT_LOADED: return "This request is serviced by a module of DCGM that is not currently loaded";
	case DCGM_ST_MAX_LIMIT: return "Max limit reached for the object";
	default: return "Generic unspecified error";
	}
}

dcgmReturn_t dcgmInit(void) { return bell ? DCGM_ST_OK : DCGM_ST_INIT_ERROR; }

// A client that asked for its groups to outlive it would litter a real engine.
dcgmReturn_t dcgmConnect_v2(const char *address, dcgmConnectV2Params_t *params, dcgmHandle_t *handle) {
	TRY(misbehave("driver", __func__));
	if (params->version != dcgmConnectV2Params_version2 || params->persistAfterDisconnect || params->addressIsUnixSocket)
		return DCGM_ST_BADPARAM;
	char listening[MAX_LINE];
	generation = number_or_zero("engine", "generation");
	if (number_or_zero("engine", "stopped") || !find_text("engine", "address", listening) || strcmp(address, listening) != 0)
		return DCGM_ST_CONNECTION_NOT_VALID;
	*handle = connected = 1;
	return DCGM_ST_OK;
}

// Entities
//
// DCGM numbers GPUs in its own way, and this one counts backwards. A GPU instance
// and a compute instance go by their GPU and the first MIG slot that they are in.

static int gpu_count(void) { return number_or_zero("driver", "count"); }

static int flip(int id_or_index) { return gpu_count() - 1 - id_or_index; }

static int is_gpu(dcgmGroupEntityPair_t entity) { return entity.entityGroupId == DCGM_FE_GPU; }

static int index_of(dcgmGroupEntityPair_t entity) { return flip(is_gpu(entity) ? entity.entityId : entity.entityId / MAX_MIG); }

static int is_lost(int index) { return number_or_zero(gpu_state(index), "fail.*") == GPU_IS_LOST; }

static unsigned int mig_number(int index, int slot, const char *key) {
	return number_or_zero(gpu_state(index), part_key("mig", slot, key));
}

dcgmReturn_t dcgmGetEntityGroupEntities(dcgmHandle_t handle, dcgm_field_entity_group_t kind, dcgm_field_eid_t *ids, int *count,
					unsigned int flags) {
	TRY(enter(__func__, handle));
	if (kind != DCGM_FE_GPU || flags)
		return DCGM_ST_NOT_SUPPORTED;
	*count = gpu_count();
	for (int id = 0; id < *count; id++)
		ids[id] = id;
	return DCGM_ST_OK;
}

dcgmReturn_t dcgmGetGpuStatus(dcgmHandle_t handle, unsigned int id, DcgmEntityStatus_t *status) {
	TRY(enter(__func__, handle));
	*status = is_lost(flip(id)) ? DcgmEntityStatusLost : DcgmEntityStatusOk;
	return DCGM_ST_OK;
}

dcgmReturn_t dcgmGetGpuInstanceHierarchy(dcgmHandle_t handle, dcgmMigHierarchy_v2 *hierarchy) {
	TRY(enter(__func__, handle));
	if (hierarchy->version != dcgmMigHierarchy_version2)
		return DCGM_ST_VER_MISMATCH;
	hierarchy->count = 0;
	for (int index = 0; index < gpu_count(); index++) {
		dcgmGroupEntityPair_t gpu = {DCGM_FE_GPU, flip(index)}, instance = {0};
		int slots = number_or_zero(gpu_state(index), "mig.count");
		for (int slot = 0; slot < slots && hierarchy->count + 2 <= DCGM_MAX_HIERARCHY_INFO; slot++) {
			dcgmMigEntityInfo_t info = {.nvmlGpuIndex = index, .nvmlInstanceId = mig_number(index, slot, "gi")};
			dcgmGroupEntityPair_t compute = {DCGM_FE_GPU_CI, gpu.entityId * MAX_MIG + slot};
			if (slot == 0 || mig_number(index, slot - 1, "gi") != info.nvmlInstanceId) {
				instance = (dcgmGroupEntityPair_t){DCGM_FE_GPU_I, compute.entityId};
				info.nvmlComputeInstanceId = -1;
				info.nvmlMigProfileId = mig_number(index, slot, "profile.id");
				hierarchy->entityList[hierarchy->count++] = (dcgmMigHierarchyInfo_v2){instance, gpu, info};
			}
			info.nvmlComputeInstanceId = mig_number(index, slot, "ci");
			info.nvmlMigProfileId = 0; // a compute instance's profile is another thing
			hierarchy->entityList[hierarchy->count++] = (dcgmMigHierarchyInfo_v2){compute, instance, info};
		}
	}
	return DCGM_ST_OK;
}

// Groups and watches

static dcgmReturn_t enter_group(const char *function, dcgmHandle_t handle, dcgmGpuGrp_t id) {
	TRY(enter(function, handle));
	return id < MAX_GROUPS && groups[id].used ? DCGM_ST_OK : DCGM_ST_NOT_CONFIGURED;
}

dcgmReturn_t dcgmGroupCreate(dcgmHandle_t handle, dcgmGroupType_t type, const char *name, dcgmGpuGrp_t *id) {
	TRY(enter(__func__, handle));
	if (type != DCGM_GROUP_EMPTY || !*name)
		return DCGM_ST_BADPARAM;
	for (*id = 0; *id < MAX_GROUPS; ++*id) {
		if (!groups[*id].used) {
			groups[*id] = (struct group){.used = 1};
			return DCGM_ST_OK;
		}
	}
	return DCGM_ST_MAX_LIMIT;
}

dcgmReturn_t dcgmGroupDestroy(dcgmHandle_t handle, dcgmGpuGrp_t id) {
	TRY(enter_group(__func__, handle, id));
	groups[id].used = 0;
	return DCGM_ST_OK;
}

dcgmReturn_t dcgmGroupAddEntity(dcgmHandle_t handle, dcgmGpuGrp_t id, dcgm_field_entity_group_t kind, dcgm_field_eid_t entity_id) {
	TRY(enter_group(__func__, handle, id));
	dcgmGroupEntityPair_t entity = {kind, entity_id};
	if (is_lost(index_of(entity)))
		return DCGM_ST_GPU_IS_LOST;
	if (groups[id].count == MAX_ENTITIES)
		return DCGM_ST_MAX_LIMIT;
	groups[id].entities[groups[id].count++] = entity;
	return DCGM_ST_OK;
}

dcgmReturn_t dcgmFieldGroupCreate(dcgmHandle_t handle, int count, const unsigned short *ids, const char *name, dcgmFieldGrp_t *id) {
	TRY(enter(__func__, handle));
	if (count < 1 || count > MAX_FIELDS)
		return DCGM_ST_BADPARAM;
	for (int i = 0; i < count; i++)
		if (ids[i] >= DCGM_FI_MAX_FIELDS || ids[i] == number_or_zero("engine", "unknown.field"))
			return DCGM_ST_UNKNOWN_FIELD;
	struct field_group *spare = NULL;
	for (struct field_group *other = field_groups; other < field_groups + MAX_GROUPS; other++) {
		if (!other->count)
			spare = other;
		else if (strcmp(other->name, name) == 0)
			return DCGM_ST_DUPLICATE_KEY;
	}
	if (!spare)
		return DCGM_ST_MAX_LIMIT;
	spare->count = count;
	memcpy(spare->ids, ids, count * sizeof *ids);
	snprintf(spare->name, sizeof spare->name, "%s", name);
	*id = spare - field_groups;
	return DCGM_ST_OK;
}

dcgmReturn_t dcgmFieldGroupDestroy(dcgmHandle_t handle, dcgmFieldGrp_t id) {
	TRY(enter(__func__, handle));
	field_groups[id].count = 0;
	return DCGM_ST_OK;
}

dcgmReturn_t dcgmWatchFields(dcgmHandle_t handle, dcgmGpuGrp_t id, dcgmFieldGrp_t fields, long long interval, double keep_seconds,
			     int keep_samples) {
	TRY(enter_group(__func__, handle, id));
	if (interval <= 0)
		return DCGM_ST_BADPARAM;
	for (int i = 0; i < field_groups[fields].count; i++) {
		groups[id].watched[field_groups[fields].ids[i]] = 1;
		if (field_groups[fields].ids[i] == DCGM_FI_DEV_XID_ERROR)
			groups[id].keeps_history = keep_samples != 1 && keep_seconds >= 60;
	}
	return DCGM_ST_OK;
}

dcgmReturn_t dcgmUpdateAllFields(dcgmHandle_t handle, int wait) {
	(void)wait;
	return enter(__func__, handle);
}

static int is_watched(dcgmGroupEntityPair_t entity, unsigned short field) {
	for (struct group *group = groups; group < groups + MAX_GROUPS; group++)
		for (int i = 0; group->used && group->watched[field] && i < group->count; i++)
			if (memcmp(&group->entities[i], &entity, sizeof entity) == 0)
				return 1;
	return 0;
}

// Xids
//
// The file "samples" only grows, by lines of "gpu gi ci value stamp".

struct sample {
	int index;
	unsigned int gi, ci;
	long long value, stamp;
};

// owner_of returns what the samples that are stored on an entity have in common.
static struct sample owner_of(dcgmGroupEntityPair_t entity) {
	struct sample owner = {.index = index_of(entity), .gi = -1, .ci = -1};
	if (!is_gpu(entity))
		owner.gi = mig_number(owner.index, entity.entityId % MAX_MIG, "gi");
	if (entity.entityGroupId == DCGM_FE_GPU_CI)
		owner.ci = mig_number(owner.index, entity.entityId % MAX_MIG, "ci");
	return owner;
}

// next_sample moves at, which starts at a newline, past the owner's next whole line.
static int next_sample(const char **at, struct sample owner, struct sample *s) {
	for (const char *end; (end = strchr(*at + 1, '\n'));) {
		char line[MAX_LINE];
		snprintf(line, sizeof line, "%.*s", (int)(end - *at), *at);
		*at = end;
		if (sscanf(line, "%d %u %u %lld %lld", &s->index, &s->gi, &s->ci, &s->value, &s->stamp) == 5 &&
		    s->index == owner.index && s->gi == owner.gi && s->ci == owner.ci)
			return 1;
	}
	return 0;
}

// latest_sample has no stamp if there is none.
static struct sample latest_sample(dcgmGroupEntityPair_t entity) {
	struct sample owner = owner_of(entity), latest = {0}, sample;
	char *store = read_state("samples");
	for (const char *at = store; next_sample(&at, owner, &sample);)
		if (sample.stamp >= latest.stamp)
			latest = sample;
	free(store);
	return latest;
}

dcgmReturn_t dcgmGetValuesSince_v2(dcgmHandle_t handle, dcgmGpuGrp_t id, dcgmFieldGrp_t fields, long long since, long long *next,
				   dcgmFieldValueEntityEnumeration_f deliver, void *user_data) {
	TRY(enter_group(__func__, handle, id));
	if (field_groups[fields].count != 1 || field_groups[fields].ids[0] != DCGM_FI_DEV_XID_ERROR)
		return DCGM_ST_NOT_SUPPORTED;
	if (!groups[id].watched[DCGM_FI_DEV_XID_ERROR])
		return DCGM_ST_NOT_WATCHED;
	long long until = now();
	char *store = read_state("samples"); // once, as the real call asks its engine once
	for (int i = 0; i < groups[id].count; i++) {
		dcgmGroupEntityPair_t entity = groups[id].entities[i];
		long long oldest = groups[id].keeps_history ? since : latest_sample(entity).stamp;
		const char *at = store;
		for (struct sample owner = owner_of(entity), sample; next_sample(&at, owner, &sample);) {
			dcgmFieldValue_v1 value = {.version = dcgmFieldValue_version1, .fieldId = DCGM_FI_DEV_XID_ERROR,
						   .fieldType = DCGM_FT_INT64, .ts = sample.stamp, .value.i64 = sample.value};
			if (sample.stamp >= oldest && sample.stamp >= since && sample.stamp <= until)
				deliver(entity.entityGroupId, entity.entityId, &value, 1, user_data);
		}
	}
	free(store);
	*next = until + 1;
	return DCGM_ST_OK;
}

// Readings

static const struct reading {
	unsigned short field;
	char type;
	const char *key;
	long long unit; // of DCGM's, in NVML's
} readings[] = {
	{DCGM_FI_DEV_GPU_UUID, DCGM_FT_STRING, "uuid", 0},
	{DCGM_FI_DEV_GPU_NAME, DCGM_FT_STRING, "model", 0},
	{DCGM_FI_DEV_BOARD_SERIAL, DCGM_FT_STRING, "serial", 0},
	{DCGM_FI_DEV_VBIOS_VERSION, DCGM_FT_STRING, "vbios", 0},
	{DCGM_FI_DEV_PCI_BUS_ID, DCGM_FT_STRING, "bus.id", 0},
	{DCGM_FI_SYSTEM_DRIVER_VERSION, DCGM_FT_STRING, "version", 0},
	{DCGM_FI_DEV_NVML_INDEX, DCGM_FT_INT64, "index", 1},
	{DCGM_FI_DEV_GPU_MINOR_NUMBER, DCGM_FT_INT64, "minor", 1},
	{DCGM_FI_DEV_GPU_TEMP_CELSIUS, DCGM_FT_INT64, "temperature", 1},
	{DCGM_FI_DEV_BOARD_POWER_WATTS, DCGM_FT_DOUBLE, "power", 1000},
	{DCGM_FI_DEV_BOARD_POWER_LIMIT_ENFORCED_WATTS, DCGM_FT_DOUBLE, "power.limit", 1000},
	{DCGM_FI_DEV_FB_USED, DCGM_FT_INT64, "memory.used", 1 << 20},
	{DCGM_FI_DEV_FB_TOTAL, DCGM_FT_INT64, "memory.total", 1 << 20},
	{DCGM_FI_DEV_CLOCKS_EVENT_REASONS, DCGM_FT_INT64, "throttle", 1},
	{DCGM_FI_DEV_GPU_RECOVERY_ACTION, DCGM_FT_INT64, "recovery", 1},
	{DCGM_FI_DEV_PCIE_REPLAY_TOTAL, DCGM_FT_INT64, "pcie.replays", 1},
	{DCGM_FI_DEV_ECC_SBE_VOL_TOTAL, DCGM_FT_INT64, "ecc.volatile.corrected", 1},
	{DCGM_FI_DEV_ECC_DBE_VOL_TOTAL, DCGM_FT_INT64, "ecc.volatile.uncorrected", 1},
	{DCGM_FI_DEV_ECC_SBE_AGG_TOTAL, DCGM_FT_INT64, "ecc.aggregate.corrected", 1},
	{DCGM_FI_DEV_ECC_DBE_AGG_TOTAL, DCGM_FT_INT64, "ecc.aggregate.uncorrected", 1},
	{DCGM_FI_DEV_ROW_REMAP_CORRECTABLE_TOTAL, DCGM_FT_INT64, "rows.correctable", 1},
	{DCGM_FI_DEV_ROW_REMAP_UNCORRECTABLE_TOTAL, DCGM_FT_INT64, "rows.uncorrectable", 1},
	{DCGM_FI_DEV_ROW_REMAP_PENDING, DCGM_FT_INT64, "rows.pending", 1},
	{DCGM_FI_DEV_ROW_REMAP_FAILED, DCGM_FT_INT64, "rows.failed", 1},
	{DCGM_FI_DEV_PAGE_RETIRED_SBE_TOTAL, DCGM_FT_INT64, "pages.single", 1},
	{DCGM_FI_DEV_PAGE_RETIRED_DBE_TOTAL, DCGM_FT_INT64, "pages.double", 1},
	{DCGM_FI_DEV_PAGE_RETIRED_PENDING, DCGM_FT_INT64, "pages.pending", 1},
	{0},
};

// find_reading gives a MIG device its profile for a name.
static int find_reading(dcgmGroupEntityPair_t entity, const struct reading *reading, char text[MAX_LINE]) {
	int index = index_of(entity);
	if (is_lost(index) || number_or_zero("engine", "blind"))
		return 0;
	if (reading->field == DCGM_FI_SYSTEM_DRIVER_VERSION)
		return find_text("driver", reading->key, text);
	if (is_gpu(entity))
		return find_text(gpu_state(index), reading->key, text);
	const char *key = reading->field == DCGM_FI_DEV_GPU_NAME ? "profile" : reading->key;
	return find_text(gpu_state(index), part_key("mig", entity.entityId % MAX_MIG, key), text);
}

// What a GPU does not support is a blank, with a status of OK.
static dcgmReturn_t read_value(dcgmGroupEntityPair_t entity, dcgmFieldValue_v2 *value) {
	if (value->fieldId == DCGM_FI_DEV_XID_ERROR) {
		struct sample latest = latest_sample(entity);
		value->fieldType = DCGM_FT_INT64;
		value->value.i64 = latest.value;
		value->ts = latest.stamp;
		return latest.stamp ? DCGM_ST_OK : DCGM_ST_NO_DATA;
	}
	const struct reading *reading = readings;
	while (reading->key && reading->field != value->fieldId)
		reading++;
	if (!reading->key)
		return DCGM_ST_UNKNOWN_FIELD;
	char text[MAX_LINE];
	int found = find_reading(entity, reading, text);
	value->fieldType = reading->type;
	if (reading->type == DCGM_FT_STRING)
		strcpy(value->value.str, found ? text : DCGM_STR_NOT_SUPPORTED);
	else if (reading->type == DCGM_FT_DOUBLE)
		value->value.dbl = found ? atof(text) / reading->unit : DCGM_FP64_NOT_SUPPORTED;
	else
		value->value.i64 = found ? atoll(text) / reading->unit : DCGM_INT64_NOT_SUPPORTED;
	return DCGM_ST_OK;
}

dcgmReturn_t dcgmEntitiesGetLatestValues(dcgmHandle_t handle, dcgmGroupEntityPair_t entities[], unsigned int entity_count,
					 unsigned short fields[], unsigned int field_count, unsigned int flags, dcgmFieldValue_v2 values[]) {
	TRY(enter(__func__, handle));
	for (unsigned int i = 0; i < entity_count * field_count; i++) {
		dcgmGroupEntityPair_t entity = entities[i / field_count];
		values[i] = (dcgmFieldValue_v2){.version = dcgmFieldValue_version2, .entityGroupId = entity.entityGroupId,
						.entityId = entity.entityId, .fieldId = fields[i % field_count], .ts = now()};
		int available = flags & DCGM_FV_FLAG_LIVE_DATA || is_watched(entity, values[i].fieldId);
		values[i].status = available ? read_value(entity, &values[i]) : DCGM_ST_NOT_WATCHED;
	}
	return DCGM_ST_OK;
}

// Health

dcgmReturn_t dcgmHealthSet(dcgmHandle_t handle, dcgmGpuGrp_t id, dcgmHealthSystems_t systems) {
	TRY(enter_group(__func__, handle, id));
	groups[id].health = systems;
	return DCGM_ST_OK;
}

dcgmReturn_t dcgmHealthCheck(dcgmHandle_t handle, dcgmGpuGrp_t id, dcgmHealthResponse_t *response) {
	TRY(enter_group(__func__, handle, id));
	if (response->version != dcgmHealthResponse_version5)
		return DCGM_ST_VER_MISMATCH;
	response->incidentCount = 0;
	for (int i = 0; i < groups[id].count; i++) {
		const char *file = gpu_state(index_of(groups[id].entities[i]));
		int alerts = number_or_zero(file, "alert.count");
		for (int alert = 0; alert < alerts && response->incidentCount < DCGM_HEALTH_WATCH_MAX_INCIDENTS_V2; alert++) {
			dcgmIncidentInfo_t incident = {.entityInfo = groups[id].entities[i]};
			incident.system = number_or_zero(file, part_key("alert", alert, "watch"));
			incident.health = number_or_zero(file, part_key("alert", alert, "failing")) ? DCGM_HEALTH_RESULT_FAIL : DCGM_HEALTH_RESULT_WARN;
			incident.error.code = number_or_zero(file, part_key("alert", alert, "code"));
			find_text(file, part_key("alert", alert, "message"), incident.error.msg);
			if (incident.system & groups[id].health)
				response->incidents[response->incidentCount++] = incident;
		}
	}
	return DCGM_ST_OK;
}
