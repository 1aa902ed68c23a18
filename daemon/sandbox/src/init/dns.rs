//! The sandbox's name server. No query leaves it: a name that is allowed gets an address that stands for it.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, RCODE, ResourceRecord, TYPE};

/// The start of 198.18.0.0/15, which is set aside for testing and routed nowhere.
const FIRST: u32 = Ipv4Addr::new(198, 18, 0, 1).to_bits();
const MAX_NAMES: usize = 100_000;

#[derive(Default)]
pub(super) struct Names {
    names: Vec<String>,
    numbers: HashMap<String, u32>,
}

impl Names {
    /// The name that an address stands for, or else the address itself.
    pub fn host(&self, address: IpAddr) -> String {
        let number = if let IpAddr::V4(v4) = address { v4.to_bits().checked_sub(FIRST) } else { None };
        number.and_then(|number| self.names.get(number as usize)).cloned().unwrap_or_else(|| address.to_string())
    }

    /// `None` for what is no query.
    pub fn answer(&mut self, query: &[u8], is_allowed: impl FnOnce(&str) -> bool) -> Option<Vec<u8>> {
        let query = Packet::parse(query).ok()?;
        let question = query.questions.first()?;
        let name = question.qname.to_string().to_lowercase();
        if !self.numbers.contains_key(&name) && self.names.len() < MAX_NAMES && is_allowed(&name) {
            self.numbers.insert(name.clone(), FIRST + self.names.len() as u32);
            self.names.push(name.clone());
        }
        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        reply.questions.push(question.clone());
        match self.numbers.get(&name) {
            None => *reply.rcode_mut() = RCODE::NameError,
            Some(number) if question.qtype == TYPE::A.into() => {
                let address = RData::A(Ipv4Addr::from_bits(*number).into());
                reply.answers.push(ResourceRecord::new(question.qname.clone(), CLASS::IN, 3600, address));
            }
            Some(_) => {}
        }
        reply.build_bytes_vec().ok()
    }
}
