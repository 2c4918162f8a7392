//! What the provider offers, and whether that meets an application's hints to `fi_getinfo`.
//!
//! In the hints, zero always leaves the choice to the provider. This module has no I/O.

use std::ffi::{CStr, c_int};

use senic_messaging::{MAX_INJECT, MAX_PENDING};

use crate::abi::*;

/// The name of the provider, and of its one fabric and one domain.
pub(crate) const NAME: &CStr = c"senic";

/// The most pieces in a transfer's local buffer.
pub(crate) const IOV_LIMIT: usize = 4;

/// Bytes in the longest transfer: the most that a process can address on x86-64.
pub(crate) const MAX_TRANSFER: usize = 1 << 47;

/// How many objects of one class a domain is said to hold. The provider has no limit of its own.
const MAX_OBJECTS: usize = 1 << 16;

const SENDING: u64 = FI_SEND | FI_READ | FI_WRITE;
const RECEIVING: u64 = FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE;
const MESSAGE_DIRECTIONS: u64 = FI_SEND | FI_RECV;
const MEMORY_DIRECTIONS: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
const TRANSFERS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
const RECEIVE_OPTIONS: u64 = FI_MULTI_RECV | FI_DIRECTED_RECV | FI_SOURCE;
const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const CAPS: u64 = TRANSFERS | SENDING | RECEIVING | RECEIVE_OPTIONS | REACH;

const ORDER: u64 = FI_ORDER_STRICT | FI_ORDER_RMA_AND_ATOMIC;

/// The flags that an endpoint may have as the default for what it sends.
pub(crate) const TX_OP_FLAGS: u64 = FI_COMPLETION
    | FI_INJECT
    | FI_INJECT_COMPLETE
    | FI_TRANSMIT_COMPLETE
    | FI_DELIVERY_COMPLETE
    | FI_MATCH_COMPLETE;
/// The flags that an endpoint may have as the default for its receives.
pub(crate) const RX_OP_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV;

/// The format of tags that libfabric's providers give when any split into fields will do.
const ANY_TAG_FORMAT: u64 = 0xaaaa_aaaa_aaaa_aaaa;

/// The number of the protocol: provider-specific, and then "SEN" in ASCII.
const PROTOCOL: u32 = FI_PROV_SPECIFIC | 0x53_45_4e;

/// The numbers in an `fi_info`. Its pointers are not looked at here.
#[derive(Clone, Copy, Default)]
pub(crate) struct Attributes {
    pub(crate) caps: u64,
    pub(crate) addr_format: u32,
    pub(crate) tx: fi_tx_attr,
    pub(crate) rx: fi_rx_attr,
    pub(crate) ep: fi_ep_attr,
    pub(crate) domain: fi_domain_attr,
}

/// The attributes with which the provider meets `hints`, if it can. `version` is the version of the
/// API that the application was written for.
pub(crate) fn offer(version: u32, hints: &Attributes) -> Option<Attributes> {
    let caps = caps(hints.caps | hints.tx.caps | hints.rx.caps);
    let offer = Attributes {
        caps,
        addr_format: 0,
        tx: fi_tx_attr {
            caps: caps & (TRANSFERS | SENDING),
            op_flags: hints.tx.op_flags & TX_OP_FLAGS,
            msg_order: ORDER,
            inject_size: MAX_INJECT,
            size: MAX_PENDING,
            iov_limit: IOV_LIMIT,
            rma_iov_limit: 1,
            ..Default::default()
        },
        rx: fi_rx_attr {
            caps: caps & (TRANSFERS | RECEIVING | RECEIVE_OPTIONS),
            op_flags: hints.rx.op_flags & RX_OP_FLAGS,
            msg_order: ORDER,
            size: MAX_PENDING,
            iov_limit: IOV_LIMIT,
            ..Default::default()
        },
        ep: fi_ep_attr {
            r#type: FI_EP_RDM,
            protocol: PROTOCOL,
            protocol_version: 1,
            max_msg_size: MAX_TRANSFER,
            max_order_raw_size: MAX_TRANSFER,
            max_order_war_size: MAX_INJECT,
            max_order_waw_size: MAX_TRANSFER,
            mem_tag_format: or(hints.ep.mem_tag_format, ANY_TAG_FORMAT),
            tx_ctx_cnt: 1,
            rx_ctx_cnt: 1,
            ..Default::default()
        },
        domain: domain(version, &hints.domain),
    };
    meets(&offer, hints).then_some(offer)
}

/// Whether the hints show that the application relies on the provider to reach its own node. MPICH
/// does not, but hands back as its hints all the capabilities that it was offered without any.
pub(crate) fn asks_for_local_comm(hints: &Attributes) -> bool {
    hints.caps & FI_LOCAL_COMM != 0 && hints.caps != CAPS
}

/// The capabilities to give for those `asked` for. Those that change behaviour or cost time are
/// given only on request, or to an application that asks for nothing.
fn caps(asked: u64) -> u64 {
    let mut caps = or(asked, CAPS) | REACH | FI_MULTI_RECV;
    if caps & TRANSFERS == 0 {
        caps |= TRANSFERS;
    }
    for (transfers, directions) in
        [(FI_MSG | FI_TAGGED, MESSAGE_DIRECTIONS), (FI_RMA | FI_ATOMIC, MEMORY_DIRECTIONS)]
    {
        if caps & transfers != 0 && caps & directions == 0 {
            caps |= directions;
        }
    }
    caps
}

fn domain(version: u32, hints: &fi_domain_attr) -> fi_domain_attr {
    // Before 1.5 the mode was one of two values, not a set of requirements.
    let is_enumerated = version < (1 << 16 | 5);
    fi_domain_attr {
        threading: or(hints.threading, FI_THREAD_SAFE),
        control_progress: or(hints.control_progress, FI_PROGRESS_AUTO),
        data_progress: or(hints.data_progress, FI_PROGRESS_MANUAL),
        resource_mgmt: or(hints.resource_mgmt, FI_RM_ENABLED),
        av_type: or(hints.av_type, FI_AV_TABLE),
        mr_mode: match hints.mr_mode {
            mode @ (FI_MR_BASIC | FI_MR_SCALABLE) => mode,
            _ if is_enumerated => FI_MR_SCALABLE,
            _ => 0,
        },
        mr_key_size: size_of::<u64>(),
        cq_data_size: size_of::<u64>(),
        cq_cnt: MAX_OBJECTS,
        ep_cnt: MAX_OBJECTS,
        tx_ctx_cnt: MAX_OBJECTS,
        rx_ctx_cnt: MAX_OBJECTS,
        max_ep_tx_ctx: 1,
        max_ep_rx_ctx: 1,
        cntr_cnt: MAX_OBJECTS,
        mr_iov_limit: 1,
        caps: REACH,
        mr_cnt: MAX_OBJECTS,
        ..Default::default()
    }
}

fn meets(offer: &Attributes, hints: &Attributes) -> bool {
    let is_subset = |(asked, offered): (u64, u64)| asked & !offered == 0;
    let is_one_of = |asked: c_int, offered: &[c_int]| asked == 0 || offered.contains(&asked);
    let flags = [
        (offer.caps | hints.domain.caps, CAPS),
        (hints.tx.op_flags, TX_OP_FLAGS),
        (hints.rx.op_flags, RX_OP_FLAGS),
        (hints.tx.msg_order | hints.rx.msg_order, ORDER),
        (hints.tx.comp_order | hints.rx.comp_order, 0),
    ];
    flags.into_iter().all(is_subset)
        && limits(hints).into_iter().zip(limits(offer)).all(|(asked, offered)| asked <= offered)
        && hints.addr_format == 0
        && [0, PROTOCOL].contains(&hints.ep.protocol)
        && is_one_of(hints.ep.r#type, &[FI_EP_RDM])
        && is_one_of(hints.domain.av_type, &[FI_AV_MAP, FI_AV_TABLE])
        && hints.domain.data_progress != FI_PROGRESS_AUTO
}

/// The attributes of which an application asks for at least so much.
fn limits(Attributes { tx, rx, ep, domain, .. }: &Attributes) -> [usize; 23] {
    [
        tx.inject_size,
        tx.size,
        tx.iov_limit,
        tx.rma_iov_limit,
        rx.size,
        rx.iov_limit,
        ep.protocol_version as usize,
        ep.max_msg_size,
        ep.max_order_raw_size,
        ep.max_order_war_size,
        ep.max_order_waw_size,
        ep.tx_ctx_cnt,
        ep.rx_ctx_cnt,
        ep.auth_key_size,
        domain.cq_data_size,
        domain.cq_cnt,
        domain.ep_cnt,
        domain.max_ep_tx_ctx,
        domain.max_ep_rx_ctx,
        domain.max_ep_stx_ctx,
        domain.max_ep_srx_ctx,
        domain.mr_iov_limit,
        domain.auth_key_size,
    ]
}

/// `asked`, or `default` if the application has left it at zero.
fn or<T: Default + PartialEq>(asked: T, default: T) -> T {
    if asked == T::default() { default } else { asked }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION: u32 = 1 << 16 | 17;

    fn offer_for(change: impl Fn(&mut Attributes)) -> Option<Attributes> {
        let mut hints = Attributes::default();
        change(&mut hints);
        offer(VERSION, &hints)
    }

    #[test]
    fn no_hints_get_every_capability() {
        assert_eq!(offer_for(|_| {}).unwrap().caps, CAPS);
    }

    #[test]
    fn handing_back_the_whole_offer_is_no_request_for_local_communication() {
        let asks = |caps| asks_for_local_comm(&Attributes { caps, ..Default::default() });
        let offered = offer_for(|_| {}).unwrap().caps;
        assert_eq!([FI_TAGGED | REACH, FI_TAGGED, offered].map(asks), [true, false, false]);
    }

    #[test]
    fn a_source_is_honoured_and_reported_only_on_request() {
        let caps = offer_for(|hints| hints.caps = FI_TAGGED).unwrap().caps;
        assert_eq!(caps, FI_TAGGED | FI_SEND | FI_RECV | FI_MULTI_RECV | REACH);
    }

    #[test]
    fn default_flags_and_threading_come_back_as_they_were_asked_for() {
        let flags = FI_COMPLETION | FI_DELIVERY_COMPLETE;
        let offer = offer_for(|hints| {
            (hints.tx.op_flags, hints.rx.op_flags) = (flags, FI_COMPLETION);
            hints.domain.threading = 3;
        });
        let Attributes { tx, rx, domain, .. } = offer.unwrap();
        assert_eq!((tx.op_flags, rx.op_flags, domain.threading), (flags, FI_COMPLETION, 3));
    }

    #[test]
    fn registration_is_by_offset_unless_the_application_knows_only_the_basic_mode() {
        let mode = |asked| offer_for(|hints| hints.domain.mr_mode = asked).unwrap().domain.mr_mode;
        assert_eq!([mode(FI_MR_VIRT_ADDR | FI_MR_PROV_KEY), mode(FI_MR_BASIC)], [0, FI_MR_BASIC]);
    }

    #[test]
    fn hints_that_cannot_be_met_get_no_offer() {
        let changes: [fn(&mut Attributes); 7] = [
            |hints| hints.ep.r#type = 1,
            |hints| hints.caps = FI_MSG | FI_FENCE,
            |hints| hints.domain.data_progress = FI_PROGRESS_AUTO,
            |hints| hints.tx.inject_size = MAX_INJECT + 1,
            |hints| hints.tx.op_flags = FI_COMMIT_COMPLETE,
            |hints| hints.ep.rx_ctx_cnt = usize::MAX,
            |hints| hints.addr_format = 2,
        ];
        for (index, change) in changes.into_iter().enumerate() {
            assert!(offer_for(change).is_none(), "case {index}");
        }
    }
}
