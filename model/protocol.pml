/* One transaction across two datanodes, with recovery, decision deletion and failover. See README.md. */

/* The safeguards. -DDISABLED=A switches one off, and -DDISABLED=A+B two. */
#define SOFT_KILL       1    /* No KILL of ours ends a semi-synchronous wait. */
#define KILL_CHECK      2    /* After someone else's hard KILL, a reply counts only once it is proved replicated. */
#define DECISION_PROOF  4    /* Recovery proves a commit decision replicated before it acts on it. */
#define DELETION_PROOF  8    /* It proves XA COMMIT replicated before it deletes the decision. */
#define RESTART_PROOF   16   /* A restarted primary gets no lease until the replica has its binary log. */
#define LEASE           32   /* A router uses the old primary only under a lease. */
#define LEASE_WAIT      64   /* A promotion waits for the leases to expire. */
#define DOUBT_RECORD    128  /* An asynchronous primary's lease needs a confirmer that holds a record of doubt. */
#define WITNESS_CAS     256  /* A witness that holds a record of doubt refuses the promotion. */
#define NEWEST_RECORD   512  /* So does one whose record the winner lacks, such as the one that clears the doubt. */
#ifndef DISABLED
#define DISABLED 0
#endif
#ifndef FOREIGN_KILL
#define FOREIGN_KILL true  /* Whether someone else may send a hard KILL. */
#endif
#define is_enabled(safeguard) (((DISABLED) & safeguard) == 0)

/* Servers. OLD and NEW are the replicated datanode's primary and replica. PLAIN is the other datanode. */
#define OLD   0
#define NEW   1
#define PLAIN 2
#define REPLICATED OLD

/* -DDECIDER=REPLICATED or -DDECIDER=PLAIN names the datanode that holds the decision. */
#define PARTICIPANT (PLAIN - DECIDER)
#define get_primary(datanode) (datanode == REPLICATED && is_promoted -> NEW : datanode)

/* Transactions in a binary log. Each occurs once, so a log is a bit set. */
#define DECISION    1   /* The decider's own work, with the decision row. */
#define DELETION    2   /* Of the decision row. */
#define XA_PREPARE  4
#define XA_COMMIT   8
#define XA_ROLLBACK 16
#define REVISION_1  32  /* Revisions 1 to 3 of the epoch record take one bit each. The odd ones record doubt. */
#define includes(log, transactions) (((transactions) & ~(log)) == 0)
#define has_decision(log) (((log) & (DECISION | DELETION)) == DECISION)
#define is_prepared(log) (((log) & (XA_PREPARE | XA_COMMIT | XA_ROLLBACK)) == XA_PREPARE)
#define get_revision(log) (((log) >> 5 & 1) + ((log) >> 6 & 1) + ((log) >> 7 & 1))
#define is_doubt(revision) ((revision) % 2 == 1)
#define LAST_REVISION 3
#define NEW_EPOCH     4

byte logged[3];           /* Each server's binary log. */
byte visible[3];          /* The part that is committed. The rest waits for the replica. */
byte received;            /* What NEW has received from OLD. */
bool is_semi_sync = true;
bool has_ack = true;      /* NEW has acknowledged a write since OLD started. */
bool has_ended_wait;      /* A hard KILL has raised Rpl_semi_sync_master_no_tx since OLD started. */
bool is_receiving = true;
bool has_new_epoch;       /* NEW holds the promotion's record. */
bool is_promoted;         /* NEW is writable. */
byte witness_revision;    /* The epoch record on PLAIN. */

mtype = { EXPIRED, EXPIRING, VALID };
mtype lease = VALID;      /* The longest that any router holds on OLD. */
#define has_lease (lease != EXPIRED || !is_enabled(LEASE))

/* The server whose reply each client awaits. The three clients are declared first, so _pid is their index. */
#define NONE 3
byte servers[3] = NONE;
#define server servers[_pid]
byte deciding_server;
bool is_vetoed;           /* The deciding transaction can no longer commit. */

/* For the properties only. */
bool is_acknowledged, was_read, has_foreign_kill;

/* A request can reach OLD at any time, since its router may pause after it has checked the lease. */
inline choose_server(datanode) {
    if
    :: server = datanode
    :: datanode == REPLICATED && is_promoted -> server = NEW
    fi
}

inline append(target, transaction) {
    logged[target] = logged[target] | transaction;
    if
    :: target != OLD || !is_semi_sync -> visible[target] = logged[target]
    :: else
    fi
}

/* Continue when `condition` holds, or give up at any time: a crash, a timeout, a partition or a closed connection. */
inline await(condition) {
    if
    :: server != NONE && condition
    :: server = NONE; goto abandoned
    fi
}

/* Stay in the current step if `condition` holds, and otherwise give up. */
inline require(condition) {
    if
    :: condition
    :: else -> server = NONE; goto abandoned
    fi
}

/* A fresh write that is acknowledged covers `transactions`. An asynchronous primary passes. */
#define is_proved(safeguard, transactions) \
    (!is_enabled(safeguard) || server != OLD || !is_semi_sync || includes(received, transactions))

inline accept_reply() {
    atomic { await((server != OLD || has_lease)); server = NONE }
}

inline wait_for_commit(transaction) {
    atomic { await(includes(visible[server], transaction) && (!has_ended_wait || is_proved(KILL_CHECK, transaction))) };
    accept_reply()
}

inline finish_branch(transaction) {
    atomic {
        choose_server(PARTICIPANT);
        require(is_prepared(logged[server]));
        append(server, transaction);
        server = NONE
    }
}

active proctype coordinator() {
    atomic { choose_server(DECIDER); deciding_server = server; server = NONE };
    atomic { choose_server(PARTICIPANT); append(server, XA_PREPARE) };
    wait_for_commit(XA_PREPARE);
    atomic { require(!is_vetoed); server = deciding_server; append(server, DECISION) };
    wait_for_commit(DECISION);
    is_acknowledged = true;
    finish_branch(XA_COMMIT);
abandoned:
    false
}

/* A recovery pass, or the coordinator after it lost the reply to its COMMIT. */
active proctype recovery() {
abandoned:
    is_prepared(visible[PARTICIPANT]) || is_prepared(visible[get_primary(PARTICIPANT)]);
    if
    :: atomic { choose_server(DECIDER); require(has_decision(visible[server])) };
       atomic { await(is_proved(DECISION_PROOF, DECISION)) };
       accept_reply();
       is_acknowledged = true;
       finish_branch(XA_COMMIT)
    :: atomic {
           choose_server(DECIDER);
           require(!has_decision(logged[server]));  /* A row that is logged and not yet visible is locked. */
           is_vetoed = is_vetoed || server == deciding_server
       };
       accept_reply();
       finish_branch(XA_ROLLBACK)
    fi;
    goto abandoned
}

active proctype decision_deletion() {
abandoned:
    atomic { choose_server(DECIDER); require(has_decision(visible[server])); server = NONE };
    atomic { choose_server(PARTICIPANT); require(!is_prepared(visible[server])) };
    atomic { await(is_proved(DELETION_PROOF, visible[server] & (XA_COMMIT | XA_ROLLBACK))) };
    accept_reply();
    atomic { choose_server(DECIDER); require(has_decision(visible[server])); append(server, DELETION); server = NONE };
    goto abandoned
}

/* Someone else's hard KILL shows a commit to readers before the replica has it, and no router can prevent that. */
active proctype reader() {
    do
    :: atomic { has_lease && includes(visible[OLD], DECISION) && !has_foreign_kill -> was_read = true }
    od
}

/* The routers' background checks of the members. */
#define revision get_revision(visible[OLD])
#define holds_doubt(held) (is_doubt(revision) && held >= revision)
#define is_protected (is_semi_sync && (has_ack || !is_enabled(RESTART_PROOF)))
#define may_confirm(held) (is_protected || holds_doubt(held) || (!is_semi_sync && !is_enabled(DOUBT_RECORD)))

active proctype member_check() {
    do
    :: atomic { !has_new_epoch && may_confirm(get_revision(received)) -> lease = VALID }
    :: atomic { witness_revision != NEW_EPOCH && may_confirm(witness_revision) -> lease = VALID }
    :: atomic {
           is_doubt(revision) == is_semi_sync && revision < LAST_REVISION ->
           append(OLD, REVISION_1 << revision)
       }
    :: atomic { witness_revision < revision -> witness_revision = revision }
    od
}

active proctype replication() {
    do
    :: atomic { is_receiving -> received = logged[OLD]; has_ack = is_semi_sync }
    :: visible[OLD] = visible[OLD] | received
    od
}

/* `shardsql failover` without --accept-data-loss, when it can't reach OLD. To block is to refuse. */
#define newest_revision (get_revision(received) > witness_revision -> get_revision(received) : witness_revision)
#define has_newest_record (get_revision(received) >= witness_revision || !is_enabled(NEWEST_RECORD))

active proctype failover() {
    do
    :: is_receiving = false;
       if
       :: is_receiving = true  /* It is refused or interrupted, and is run again. */
       :: atomic { !is_doubt(newest_revision) && has_newest_record -> witness_revision = newest_revision }; break
       fi
    od;
    has_new_epoch = true;
    atomic {
        (!is_doubt(witness_revision) && has_newest_record) || !is_enabled(WITNESS_CAS) ->
        witness_revision = NEW_EPOCH
    };
    lease = (lease == VALID -> EXPIRING : lease);  /* The wait begins. */
    atomic {
        lease = (lease == EXPIRING && is_enabled(LEASE_WAIT) -> EXPIRED : lease);
        logged[NEW] = received;
        visible[NEW] = received;
        is_promoted = true
    };
    atomic { is_semi_sync = false; visible[OLD] = logged[OLD] }  /* --rejoin releases the waiting commits. */
}

inline end_waits() {
    visible[OLD] = logged[OLD];
    has_ended_wait = true
}

inline disconnect(client) {
    servers[client] = (servers[client] == OLD -> NONE : servers[client])
}

active proctype faults() {
    do
    :: atomic { !is_enabled(SOFT_KILL) && visible[OLD] != logged[OLD] -> end_waits() }
    :: atomic { FOREIGN_KILL && visible[OLD] != logged[OLD] -> end_waits(); has_foreign_kill = true }
    :: atomic { !is_semi_sync && !is_promoted -> is_semi_sync = true }  /* By an operator. */
    :: atomic {  /* OLD crashes and restarts, which commits its whole binary log and closes its connections. */
           visible[OLD] = logged[OLD];
           has_ack = false;
           has_ended_wait = false;
           has_foreign_kill = false;
           lease = EXPIRED;
           disconnect(0);
           disconnect(1);
           disconnect(2);
           if
           :: is_semi_sync = true
           :: is_semi_sync = false
           fi
       }
    od
}

#define is_committed includes(logged[get_primary(DECIDER)], DECISION)
#define branch logged[get_primary(PARTICIPANT)]
#define can_commit (includes(branch, XA_PREPARE) && !includes(branch, XA_ROLLBACK))

/* Each failure has a variable of its own, so that the verifier's message names it. */
active proctype properties() {
    bool lost_write, lost_read, torn_transaction, stale_read, complete_run;
    atomic {
        lost_write = is_acknowledged && !(is_committed && can_commit);
        lost_read = was_read && !is_committed;
        torn_transaction = (is_committed -> !can_commit : includes(branch, XA_COMMIT));
        stale_read = has_lease && is_promoted;
        complete_run = is_acknowledged && is_promoted && !has_ack &&
            includes(logged[NEW], XA_COMMIT * (DECIDER == PLAIN)) && includes(logged[get_primary(DECIDER)], DELETION);
#ifdef FORBIDDEN
        assert(!FORBIDDEN)
#else
        assert(!lost_write);
        assert(!lost_read);
        assert(!torn_transaction);
        assert(!stale_read)
#endif
    }
}
